"""Other places for the prompt and the answer in a template."""

from promptopt.prompts.template import Part, Template

_OWN_SLOTS = (Part(True, "prompt"), Part(True, "mask"))
_CAUSAL = ("{text} {prompt} {mask}", "{prompt} {text} {mask}")
_MASKED = (
    "{text} {prompt} {mask} .",
    "{prompt} {mask} : {text}",
    "{mask} {prompt} {text}",
    "{text} {mask} {prompt}",
    "{prompt} {text} {mask} .",
)


def layouts(template: Template, causal: bool) -> list[Template]:
    """The template itself, then its texts with the prompt and the answer in each usual place."""
    places = [i for i, part in enumerate(template.parts) if part.is_slot and part not in _OWN_SLOTS]
    span = template.parts[places[0] : places[-1] + 1]
    if any(part in span for part in _OWN_SLOTS):
        texts = " ".join(f"{{{slot}}}" for slot in template.slots)
    else:
        texts = Template(span).text()
    others = (Template.parse(layout.replace("{text}", texts)) for layout in (_CAUSAL if causal else _MASKED))
    return list(dict.fromkeys([template, *others]))
