"""Where each iteration's rows come from, and the devices that they go to."""
