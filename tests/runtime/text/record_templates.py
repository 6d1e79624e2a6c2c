"""Records what transformers renders from the templates in templates/ and from a snippet for each feature of Jinja."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

HERE = Path(__file__).parent
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

FIELDS = {
    "city": {"type": "string", "description": 'A <city> & its "quarter", in \u00b0C\n'},
    "days": {"type": "array", "items": {"type": "integer", "maximum": 2**64 - 1}},
    "bias": {"type": "number", "default": 1.0, "enum": [], "extra": {}},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["city"]}
CALL = {"function": {"name": "weather", "arguments": {"city": "Z\u00fcrich", "days": [1, 2.5, None, True]}}}
CHATS: list[Json] = [
    {"messages": [{"role": "user", "content": "\u3000 Hi \U0001f600\r\n"}], "add_generation_prompt": True},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "it's"}, {"type": "image"}]},
            {"role": "assistant", "content": "<think>\nold\n</think>\n\n{{ 4 }}"},
            {"role": "user", "content": "More"},
            {"role": "assistant", "content": "<think>\nnew\n</think>\n\n8"},
        ],
        "add_generation_prompt": True,
        "enable_thinking": False,
    },
    {
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
            {"role": "tool", "content": "rain"},
            {"role": "tool", "content": "sun"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    },
    {"messages": [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]},
]

VARIABLES: Json = {
    "messages": [{"role": "user", "content": "x"}],
    "s": "\u00a0 h\u00e9llo  w\u00f6rld\U0001f600 \x1f",
    "odd": 'it\'s "q" \\ \x00\x08\x7f\u00ad\u2028\U000e0001\U0001f600\n',
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [None, True], "items": 2, "pop": 3},
    "people": [{"name": "bo", "age": 3, "pet": {"kind": "cat"}}, {"name": "Al", "age": 3}, {"name": "Cy", "age": 0}],
}


def outcome(tokenizer: PreTrainedTokenizerFast, source: str, variables: Json) -> str | None:
    """None stands for an error."""
    rest = {name: value for name, value in variables.items() if name != "messages"}
    try:
        return str(tokenizer.apply_chat_template(variables["messages"], chat_template=source, tokenize=False, **rest))
    except Exception:  # a template can raise any of Python's errors
        return None


def snippets() -> list[str]:
    """One a line, with a visible sign for each line end and tab."""
    lines = (HERE / "snippets.txt").read_text(encoding="utf-8").splitlines()
    signs = str.maketrans({"\u240a": "\n", "\u240d": "\r", "\u2409": "\t"})
    return [line.translate(signs) for line in lines if line and not line.startswith("# ")]


def main() -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)
    recorded = {
        "config": SPECIAL_TOKENS,
        "chats": CHATS,
        "templates": {
            file.name: [outcome(tokenizer, file.read_text(encoding="utf-8"), chat) for chat in CHATS]
            for file in sorted((HERE / "templates").glob("*.jinja"))
        },
        "variables": VARIABLES,
        "snippets": {source: outcome(tokenizer, source, VARIABLES) for source in snippets()},
    }
    (HERE / "templates.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
