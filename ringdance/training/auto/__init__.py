"""--recipe auto: choosing settings from the data, the device and the time."""
