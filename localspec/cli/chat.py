"""The `localspec chat` command."""

import sys
from typing import Annotated

import typer
from typer import Option

from localspec.cli import options
from localspec.cli.running import command
from localspec.config import LoadConfig
from localspec.engine.request import Request


@options.load_flags("parallel")
def chat(
    model: options.OptionalModel = None,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help="Give one reply, to piped input and TEXT."),
    ] = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repeat_penalty: Annotated[
        float | None,
        Option(min=0.01, max=100, metavar="X", help="Scale down repeated tokens. 1 is off."),
    ] = None,
    presence_penalty: Annotated[
        float | None,
        Option(min=-100, max=100, metavar="X", help="Penalise a token that has appeared."),
    ] = None,
    frequency_penalty: Annotated[
        float | None,
        Option(min=-100, max=100, metavar="X", help="Penalise a token for each appearance."),
    ] = None,
    repeat_last_n: Annotated[
        int | None, Option(min=0, metavar="N", help="Apply the penalties to the last N tokens.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Make the reply repeatable.")] = None,
    stop: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="End the reply before TEXT. Repeat for several."),
    ] = None,
    chat_template: options.ChatTemplate = None,
    reasoning: options.Reasoning = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    lookup_corpus: options.LookupCorpus = None,
    recalibrate: options.Recalibrate = False,
    *,
    config: LoadConfig,
    meter: options.Meter = True,
    tint: Annotated[bool, Option("--tint", help="Colour accepted tokens by drafter.")] = False,
    yes: options.Yes = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Chat with a model, speculatively, under a live meter.

    Sampling follows the model's own advice where no flag is given.

    \b
    Examples:
      localspec chat smollm2-1.7b
      localspec chat ./target.gguf --draft ./small.gguf --draft lookup
      cat app.py | localspec chat -p "Add type hints." > typed.txt
    """
    interactive = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    if json and interactive:
        raise typer.BadParameter("it describes one reply, so add -p TEXT.", param_hint="--json")
    with command(yes=yes, verbose=verbose) as reporter:
        from localspec.chat.session import ChatSession
        from localspec.cli.one_reply import give_one_reply, read_question
        from localspec.llm.lookup_texts import read_corpus
        from localspec.llm.pair import Pair
        from localspec.models.sampling import sampling_for
        from localspec.plan.default_pair import choose_pair
        from localspec.store import last_pair
        from localspec.ui.live.reply_view import ReplyView

        sampling = options.given_sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repeat_penalty=repeat_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repeat_last_n=repeat_last_n,
            seed=seed,
        )
        question = None if interactive else read_question(prompt)
        template = options.read_template(chat_template)
        corpus = read_corpus(lookup_corpus or (), reporter)

        model, drafts = choose_pair(model, draft, draft_tokens, config, reporter)
        with Pair.load(model, drafts, config, reporter, recalibrate=recalibrate) as pair:
            pair.add_corpus(corpus)
            request = Request(
                sampling=sampling_for(pair.target, sampling),
                max_tokens=max_tokens,
                stop=tuple(stop or ()),
            )
            session = ChatSession(
                pair, request, reporter, system=system, reasoning=reasoning, template=template
            )
            last_pair.remember(pair.target.reference, pair.drafters.request.values)
            view = ReplyView(pair, meter=meter, tinted=tint, text=not json)
            if question is None:
                from localspec.cli.repl import Repl

                session.recall_saved_chats()
                Repl(session, view, reporter).run()
            else:
                give_one_reply(session, view, question, as_json=json)
