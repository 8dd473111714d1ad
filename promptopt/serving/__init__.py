"""`promptopt serve`: a saved run behind HTTP, with the routes of Text Embeddings Inference."""

import gc
import logging
import math
import socket
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from ipaddress import ip_address
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, PositiveInt, SkipValidation, model_validator
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse

from promptopt.data.examples import Example
from promptopt.data.table import cell_text
from promptopt.errors import RunError, UserError
from promptopt.predictor import Answer
from promptopt.runs.loading import Asking
from promptopt.serving.limits import (
    MAX_CONNECTIONS,
    MAX_INPUTS,
    MAX_REQUESTS,
    TEXT_CHARACTERS,
    Batcher,
    Refusal,
    RequestLimits,
    TimedConnection,
)
from promptopt.workflows.inference import SavedPredictor

log = logging.getLogger(__name__)


Input = str | list[str] | dict[str, str]
SHAPE = 'Send JSON, with that content type, such as {"inputs": "a text"} or {"inputs": [["one"], ["another"]]}.'


class RequestPart(BaseModel):
    """A part of a request. Its first unknown key ends the check, where pydantic would make an error for each."""

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key[:40]!r} is not one of {', '.join(cls.model_fields)}")
        return given


class HubParameters(RequestPart):
    """The options that huggingface_hub's InferenceClient sends."""

    top_k: PositiveInt | None = Field(None, description="Give only this many labels.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(None, description="`none` is `raw_scores`.")


class Body(RequestPart):
    """A request has one input or a list of them. An input is a text, or a list or a map with a text for each slot."""

    # `_rows` checks this and stops at the first fault. pydantic would make several errors for each item.
    inputs: SkipValidation[Input | list[Input]] = Field(examples=["I was charged twice"])
    parameters: HubParameters | None = None
    min_confidence: float | None = Field(None, description="Below this probability, the reply is an empty list.")
    in_scope: bool | None = Field(None, description="For a text that is unlike every class, the reply is empty.")
    explain: bool = Field(False, description="The best label comes with the nearest labelled rows.")
    raw_scores: bool = Field(False, description="Give the logarithms of the probabilities.")
    truncate: bool | None = Field(None, description="If false, a text that would be cut is refused.")
    truncation_direction: str | None = Field(None, description="It has no effect.")


class Item(BaseModel):
    """A label with its score or, in generation, the output."""

    label: str | None = None
    score: float | None = None
    given: bool | None = Field(default=None, description="With several labels a row: whether it reaches its threshold.")
    cut: bool | None = Field(default=None, description="On the first item: the text was too long to be read whole.")
    nearest: list[dict[str, str]] | None = None
    generated_text: str | None = None


class ErrorReply(BaseModel):
    """Why a request was refused."""

    error: str
    error_type: str


def make_app(saved: SavedPredictor, usual: Asking, name: str) -> FastAPI:
    """`usual` holds the options of a request that sets none, but its `explain` only lets requests ask for that."""
    app = FastAPI(title="promptopt", version=version("promptopt"), redoc_url=None)
    app.add_middleware(RequestLimits)
    export = saved.export
    slots = export.slots or ["text"]
    function = "sigmoid" if export.thresholds else "softmax"
    errors: dict[int | str, dict[str, Any]] = {code: {"model": ErrorReply} for code in (403, 413, 422, 424, 429)}

    def answer(rows: Sequence[Example], asking: Asking) -> list[Answer]:
        found = saved.answer(rows, asking)
        saved.warn()
        return found

    batcher = Batcher(answer)

    async def replies(body: Body) -> list[list[Item]]:
        rows = _rows([body.inputs] if _is_one(body.inputs, slots) else body.inputs, slots)
        parameters = body.parameters or HubParameters.model_validate({})
        if parameters.function_to_apply not in (None, "none", function):
            raise Refusal(422, f"This classifier's scores come from a {function}. Leave out function_to_apply.")
        if body.explain and not usual.explain:
            raise Refusal(403, "`explain` shows training texts, so the server must be started with --explain.")
        asking = Asking(
            usual.min_confidence if body.min_confidence is None else body.min_confidence,
            usual.in_scope if body.in_scope is None else body.in_scope,
            body.explain,
        )
        try:
            answers = await batcher.answer(rows, asking)
        except UserError as error:
            raise Refusal(422, str(error)) from None
        except Exception as error:
            # Its message may quote a text.
            log.error("A request failed with %s.", type(error).__name__)
            raise Refusal(424, str(error) if isinstance(error, RunError) else "The model failed.") from None
        for number, each in enumerate(answers):
            if each.unanswered == "failed":
                raise Refusal(424, f"The model's server failed on input {number}.")
            if each.cut and body.truncate is False:
                raise Refusal(
                    413, f"Input {number} is longer than the model reads. Shorten it, or let it be truncated."
                )
        is_raw = body.raw_scores or parameters.function_to_apply == "none"
        return [_items(each, is_raw)[: parameters.top_k] for each in answers]

    @app.post("/predict", response_model_exclude_none=True, responses=errors)
    async def predict(body: Body) -> list[Item] | list[list[Item]]:
        """The reply lists the labels with their scores, best first. A list of inputs gets a list of those."""
        found = await replies(body)
        return found[0] if _is_one(body.inputs, slots) else found

    @app.post("/", response_model_exclude_none=True, responses=errors)
    async def predict_for_hub(body: Body) -> list[Item] | list[list[Item]]:
        """This is /predict for InferenceClient, which expects a classifier's list of replies even for one text."""
        return await (replies(body) if export.labels else predict(body))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/info")
    async def info() -> dict[str, Any]:
        id2label = dict(enumerate(export.labels))
        label2id = {label: index for index, label in id2label.items()}
        kind = {"classifier": {"id2label": id2label, "label2id": label2id}} if export.labels else {"generator": {}}
        return {
            "model_id": name,
            "model_sha": export.revision,
            "model_type": kind,
            "max_concurrent_requests": MAX_REQUESTS,
            "max_client_batch_size": MAX_INPUTS,
            "max_input_length": export.max_length,
            "auto_truncate": True,
            "version": app.version,
        }

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> JSONResponse:
        return refusal.response

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        place = ".".join(part for part in first["loc"][1:] if isinstance(part, str)) or "body"
        return Refusal(422, f"{place}: {first['msg']}. {SHAPE}").response

    @app.exception_handler(400)
    async def refuse_bytes(request: Request, error: HTTPException) -> JSONResponse:
        return Refusal(422, f"The body cannot be read. {SHAPE}").response

    return app


def _is_one(inputs: Any, slots: Sequence[str]) -> bool:
    """As in Text Embeddings Inference, a list with a text for each slot is one input, and not a batch."""
    return not isinstance(inputs, list) or (len(inputs) == len(slots) and all(isinstance(x, str) for x in inputs))


def _rows(inputs: Any, slots: Sequence[str]) -> list[Example]:
    if not inputs:
        raise Refusal(422, f"`inputs` is empty. {SHAPE}")
    if len(inputs) > MAX_INPUTS:
        raise Refusal(413, f"There are {len(inputs):,} inputs, and the limit is {MAX_INPUTS} a request.")
    rows = []
    for number, row in enumerate(inputs):
        texts: list[Any] = (
            list(map(row.get, slots)) if isinstance(row, dict) else row if isinstance(row, list) else [row]
        )
        if len(texts) != len(slots) or not all(isinstance(text, str) for text in texts) or not "".join(texts).strip():
            raise Refusal(422, f"Input {number} needs a text for each of {list(slots)}. {SHAPE}")
        if sum(map(len, texts)) > TEXT_CHARACTERS:
            raise Refusal(413, f"Input {number} is over the limit of {TEXT_CHARACTERS:,} characters.")
        rows.append(Example(dict(zip(slots, map(cell_text, texts), strict=True)), ""))
    return rows


def _items(answer: Answer, is_raw: bool) -> list[Item]:
    if answer.prediction is None:
        return []
    items = [
        Item(
            label=label,
            score=math.log(max(probability, 1e-30)) if is_raw else probability,
            given=label in answer.prediction if isinstance(answer.prediction, list) else None,
        )
        for label, probability in sorted(answer.probabilities.items(), key=lambda item: -item[1])
    ] or [Item(generated_text=str(answer.prediction))]
    items[0].cut = answer.cut or None
    items[0].nearest = [each._asdict() for each in answer.nearest] or None
    return items


def serve(saved: SavedPredictor, host: str, port: int, usual: Asking) -> None:
    """The port is taken first, so that one in use is told before the models load. Requests wait until they have."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from None
    with listener:
        # Without this, a reply's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        saved.load()
        # A body of many small lists sets off collections, each of which would go through all of torch's objects.
        gc.freeze()
        app = make_app(saved, usual, saved.path.resolve().name)
        name = f"[{host}]" if ":" in host else host
        if ip_address(listener.getsockname()[0]).is_loopback:
            # A web page can reach loopback through a name of its own, which its requests then carry.
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=[name, "localhost", "127.0.0.1", "[::1]"])
        address = f"http://{name}:{listener.getsockname()[1]}"
        log.info("Serving %s at %s. POST to /predict, or open %s/docs", saved.path, address, address)
        config = uvicorn.Config(
            app,
            http=TimedConnection,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
            log_level="warning",
            access_log=False,
            lifespan="off",
        )
        # On a signal, uvicorn finishes the requests in hand, and then raises the signal again.
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
