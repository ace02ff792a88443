"""The command that lets workers start offline, and without compiling."""

from typing import Annotated

import typer

from kvferry_cli.flags import Model, ServerFlags, WorkerFlags
from kvferry_common.fleet import Role


def prepare(
    model: Model,
    server: ServerFlags,
    worker: WorkerFlags,
    role: Annotated[
        Role | None, typer.Option(help="The workers to compile for.", show_default="both")
    ] = None,
) -> None:
    """Download a model and compile it for workers with these flags. Prints its folder."""
    from kvferry_common.logs import configure_logging
    from kvferry_common.model_files import locate_model
    from kvferry_engine.backends.selection import choose_loader

    configure_logging("prepare")
    files = locate_model(model, server.revision)
    files.tokenizer_digest()
    for each in [role] if role else Role:
        options = worker.engine_options(server, each)
        loader = choose_loader(files, options)
        loader.compile(loader.layout(options.block_size))
    print(files.folder)
