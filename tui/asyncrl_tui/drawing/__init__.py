"""Pictures of a run, as lines of styled text. No markup is parsed, so text from an env stays text."""
