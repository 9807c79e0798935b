"""What every other layer shares: errors, data types, tensor descriptions and settings."""
