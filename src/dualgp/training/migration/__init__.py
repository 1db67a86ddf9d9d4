"""What it takes to resume a checkpoint of another release. No other run uses any of it."""
