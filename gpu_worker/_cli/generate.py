"""Answer a prompt, or a file of them, with a model started here or a worker that is running."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any

import anyio

import trpc

from .._engine.source import DEFAULT_MODEL
from .._worker.launch import launch
from . import options
from .prompt_file import Entry, read_prompts
from .terminal import describe_error, say, show

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "ignore_eos")

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT")
    add("--prompts", metavar="FILE", help="a prompt on each line, as text or JSON; - is stdin")
    add("--encoding", help="of that file (default: UTF-8, or UTF-16 where it shows)")
    add("--chat", action="store_true", help="send text as a user's message, in the chat template")
    add("--json", action="store_true", help="write one JSON object for each prompt")
    add(
        "--concurrency",
        type=options.positive_int,
        default=64,
        metavar="N",
        help="prompts of the file in flight at once (default: %(default)s)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--model", metavar="NAME_OR_FOLDER", help=f"(default: {DEFAULT_MODEL})")
    where.add_argument("--connect", metavar="ADDRESS", help="of a running worker or router")
    options.add_key_option(parser)

    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=options.positive_int, metavar="N", help="(default: 256)")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=options.positive_int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", default=None, help="go on to --max-tokens")
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    if (args.prompt is None) == (args.prompts is None):
        args.usage_error("give either a PROMPT or --prompts FILE")
    if args.connect and (args.engine or args.ranks or options.engine_options(args)):
        args.usage_error("with --connect the engine is already running: leave out its options")
    if args.prompts is None:
        return anyio.run(_answer_one, args)
    # Before the load, so that a bad line costs no wait.
    return anyio.run(_answer_all, args, read_prompts(args.prompts, args.encoding, say))


def _open_worker(args: argparse.Namespace) -> AbstractAsyncContextManager[Any]:
    if args.connect:
        return trpc.connect(args.connect, key=trpc.read_key(args.key_file))
    model = options.chosen_model(args)
    say(f"Loading {args.engine if options.has_own_engine(args) else model}")
    return launch(model, ranks=args.ranks or 1, engine_options=options.engine_options(args))


async def _answer(
    llm: Any, entry: Entry, args: argparse.Namespace, on_text: Callable[[str], None] | None = None
) -> Result:
    prompt = entry.prompt
    if args.chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    sampling = {name: getattr(args, name) for name in _SAMPLING if getattr(args, name) is not None}
    result: Result = {"id": entry.id, "prompt": entry.prompt, "text": "", "token_ids": []}
    async for delta in llm.generate(prompt, **sampling | entry.options):
        result["text"] += delta.text
        result["token_ids"] += delta.token_ids
        result.update(finish_reason=delta.finish_reason, cached_tokens=delta.cached_tokens)
        if on_text is not None:
            on_text(delta.text)
    return result


async def _answer_one(args: argparse.Namespace) -> int:
    entry = Entry(1, args.prompt)
    async with _open_worker(args) as llm:
        if args.json:
            show(json.dumps(await _answer(llm, entry, args)))
            return 0
        line_is_open = False

        def show_text(text: str) -> None:
            nonlocal line_is_open
            line_is_open = True
            show(text, end="")

        try:
            await _answer(llm, entry, args, show_text)
        finally:
            if line_is_open:
                show("")
    return 0


async def _answer_all(args: argparse.Namespace, entries: list[Entry]) -> int:
    """Results come out in the file's order, each as soon as those before it are out."""
    todo = enumerate(entries)
    finished: dict[int, Result] = {}
    written = failures = 0

    async def work() -> None:
        nonlocal written, failures
        for index, entry in todo:
            try:
                finished[index] = await _answer(llm, entry, args)
            except (trpc.RPCRemoteError, trpc.RPCOverloaded, trpc.RPCEncodeError) as error:
                failures += 1
                problem = describe_error(error)
                finished[index] = {"id": entry.id, "prompt": entry.prompt, "error": problem}
            advance()
            while written in finished:
                _write(finished.pop(written), args.json)
                written += 1

    async with _open_worker(args) as llm:
        with _progress_bar(len(entries)) as advance:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(args.concurrency, len(entries))):
                    tasks.start_soon(work)
    if failures:
        say(f"gpu-worker: {failures} of {len(entries)} prompts failed")
    return 1 if failures else 0


def _write(result: Result, as_json: bool) -> None:
    if as_json:
        show(json.dumps(result))
    elif "error" in result:
        say(f"[{result['id']}] failed: {result['error']}")
    else:
        prompt = result["prompt"]
        heading = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
        show(f"[{result['id']}] {heading}\n{result['text']}\n")


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True),
        # On one screen, results are printed above the bar. A file or a pipe gets them untouched.
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task = progress.add_task("Prompts", total=total)
        yield lambda: progress.advance(task)
