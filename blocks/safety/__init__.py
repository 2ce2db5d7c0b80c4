"""What stands between a controller and its actuators."""
