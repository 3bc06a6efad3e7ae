"""The images of a request, from their addresses to their token ids."""
