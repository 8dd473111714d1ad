"""This package has prompts, their templates and words, and the verbalizers that read their answers."""
