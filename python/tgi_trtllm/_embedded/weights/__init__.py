"""From a checkpoint's files to weights on the device."""
