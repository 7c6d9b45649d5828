"""From a raw observation to an env-ready action."""
