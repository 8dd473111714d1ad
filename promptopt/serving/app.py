"""The routes, and the shapes of their requests and replies."""

import logging
import math
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from promptopt.data.cells import cell_text
from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError
from promptopt.predictor import Answer
from promptopt.prompts.prompt import Template
from promptopt.serving.batching import Batcher
from promptopt.serving.limits import MOST_INPUTS, TEXT_CHARACTERS, Limits, Refusal
from promptopt.workflows.asking import Asking
from promptopt.workflows.inference import SavedPredictor

log = logging.getLogger(__name__)

Row = str | list[str] | dict[str, str]
SHAPE = 'Send JSON, with that content type, such as {"inputs": "a text"} or {"inputs": [["one"], ["another"]]}.'


class Body(BaseModel):
    """One input, or a list of them. An input with several slots is a list of its texts, or a map from slot to text."""

    model_config = ConfigDict(extra="forbid")
    inputs: Row | list[Row] = Field(examples=["I was charged twice"])
    min_confidence: float | None = Field(None, description="Below this probability, the reply is an empty list.")
    in_scope: bool | None = Field(None, description="For a text that is unlike every class, the reply is empty.")
    explain: bool = Field(False, description="The best label comes with the nearest labelled rows.")
    raw_scores: bool = Field(False, description="Give the logarithms of the probabilities.")
    truncate: bool | None = Field(None, description="It has no effect: a long text is always cut to fit.")
    truncation_direction: str | None = Field(None, description="It has no effect.")


class Item(BaseModel):
    """A label with its score or, in generation, the output."""

    label: str | None = None
    score: float | None = None
    given: bool | None = Field(default=None, description="With several labels a row: whether it reaches its threshold.")
    nearest: list[dict[str, str]] | None = None
    generated_text: str | None = None


class Error(BaseModel):
    """Why a request was refused."""

    error: str
    error_type: str


def make_app(saved: SavedPredictor, usual: Asking) -> FastAPI:
    """`usual` holds the options of a request that sets none. The models must have loaded."""
    app = FastAPI(title="promptopt", version=version("promptopt"), redoc_url=None)
    slots = Template.unchecked(saved.export.source_template).slots or ["text"]
    app.add_middleware(Limits)

    def answer(rows: Sequence[Example], asking: Asking) -> list[Answer]:
        found = saved.answer(rows, asking)
        saved.warn()
        return found

    batcher = Batcher(answer)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post(
        "/predict",
        response_model_exclude_none=True,
        responses={code: {"model": Error} for code in (413, 422, 424, 429)},
    )
    async def predict(body: Body) -> list[Item] | list[list[Item]]:
        """The labels with their scores, best first. A list of inputs gets a list of those."""
        is_one = not isinstance(body.inputs, list) or (len(slots) > 1 and all(isinstance(x, str) for x in body.inputs))
        rows = _rows([body.inputs] if is_one else body.inputs, slots)
        asking = Asking(
            usual.min_confidence if body.min_confidence is None else body.min_confidence,
            usual.in_scope if body.in_scope is None else body.in_scope,
            body.explain,
        )
        try:
            found = [_items(each, body.raw_scores) for each in await batcher.answer(rows, asking)]
        except UserError as error:
            raise Refusal(422, str(error)) from None
        except Exception as error:
            # Its message may quote a text.
            log.error("A request failed with %s.", type(error).__name__)
            raise Refusal(424, str(error) if isinstance(error, RunError) else "The model failed.") from None
        return found[0] if is_one else found

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> JSONResponse:
        return refusal.response

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        place = next((cell_text(part) for part in first["loc"][1:] if isinstance(part, str)), "body")
        return Refusal(422, f"{place}: {first['msg']}. {SHAPE}").response

    @app.exception_handler(400)
    async def refuse_bytes(request: Request, error: HTTPException) -> JSONResponse:
        return Refusal(422, f"The body cannot be read. {SHAPE}").response

    return app


def _rows(inputs: Any, slots: Sequence[str]) -> list[Example]:
    if not inputs:
        raise Refusal(422, f"`inputs` is empty. {SHAPE}")
    if len(inputs) > MOST_INPUTS:
        raise Refusal(413, f"There are {len(inputs):,} inputs, and the limit is {MOST_INPUTS} a request.")
    rows = []
    for number, row in enumerate(inputs):
        texts = [row] if isinstance(row, str) else row if isinstance(row, list) else list(map(row.get, slots))
        if len(texts) != len(slots) or None in texts or not "".join(texts).strip():
            raise Refusal(422, f"Input {number} needs a text for each of {list(slots)}.")
        if sum(map(len, texts)) > TEXT_CHARACTERS:
            raise Refusal(413, f"Input {number} is over the limit of {TEXT_CHARACTERS:,} characters.")
        rows.append(Example(dict(zip(slots, map(cell_text, texts), strict=True)), ""))
    return rows


def _items(answer: Answer, raw: bool) -> list[Item]:
    if not answer.probabilities:
        return [Item(generated_text=str(answer.prediction))]
    if answer.prediction in (None, ""):
        return []
    items = [
        Item(
            label=label,
            score=math.log(max(share, 1e-30)) if raw else share,
            given=label in answer.prediction if isinstance(answer.prediction, list) else None,
        )
        for label, share in sorted(answer.probabilities.items(), key=lambda item: -item[1])
    ]
    items[0].nearest = [each._asdict() for each in answer.nearest] or None
    return items
