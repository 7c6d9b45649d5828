"""The widgets that put pictures on the screen."""
