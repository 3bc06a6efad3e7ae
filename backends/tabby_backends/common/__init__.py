"""What the bundled backends share. It is not a plugin, and not part of the plugin API."""
