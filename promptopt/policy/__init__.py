"""The frozen backbone, the adaptor, and the sampling of prompts."""
