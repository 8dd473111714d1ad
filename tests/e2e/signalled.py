"""Run a command in another process, which signals itself at a chosen call."""

import multiprocessing
import os
import pkgutil
import sys

import torch

# Importing torch takes seconds, so one server does it for all.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "promptopt.api",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.roberta.modeling_roberta",
        "torch._dynamo",
    ]
)


def _run(arguments, cwd, threads, target, call, number):
    from promptopt.cli.main import main

    os.chdir(cwd)
    torch.set_num_threads(threads)
    if target:
        path, name = target.rsplit(".", 1)
        owner, calls = pkgutil.resolve_name(path), []
        original = getattr(owner, name)

        def signalling(*given, **named):
            calls.append(None)
            if len(calls) == call:
                os.kill(os.getpid(), number)
            return original(*given, **named)

        setattr(owner, name, signalling)
    sys.exit(main(arguments))


def start(arguments, target=None, call=0, number=0):
    cwd = os.getcwd()  # noqa: PTH109
    process = CONTEXT.Process(target=_run, args=(arguments, cwd, torch.get_num_threads(), target, call, number))
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode
