"""Arrays, factorisations and compilation: nothing here knows of a GP."""
