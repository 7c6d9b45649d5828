"""The whole-window screens, and the dialogs over them."""
