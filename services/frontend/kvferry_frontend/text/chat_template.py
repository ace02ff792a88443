"""Renders a model's chat template as transformers does, without importing it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvferry_common.errors import InvalidRequestError, StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_frontend.request import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # The template is code that came with a download, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the model's chat template is broken at line {error.lineno}: {error.message}"
            ) from error

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the assistant's next answer begins."""
        turns = [{"role": _template_role(role), "content": content} for role, content in messages]
        try:
            return self._template.render(
                messages=turns, tools=None, documents=None, add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {error}", "messages"
            ) from error


def read_template_source(files: ModelFiles) -> str | None:
    path = files.folder / "chat_template.jinja"
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
    source = files.read_optional_json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
    return source if isinstance(source, str) else None


def _template_role(role: str) -> str:
    if role not in _ROLES:
        raise InvalidRequestError(
            f"a role in messages must be one of {', '.join(_ROLES)}, not {role[:40]!r}", "messages"
        )
    # OpenAI's newer name for the system role is unknown to open models' templates.
    return "system" if role == "developer" else role


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja's own filter, this one does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
