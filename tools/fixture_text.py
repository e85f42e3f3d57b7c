"""The tiny tokenizers, chat templates and prompts of the test fixtures."""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

VOCABULARY = 384

CORPUS = """The keeper of the lighthouse counted the ships that passed in the night.
There were 12 on Monday, 345 in the month, and 6789 in the year that the storm came.
She wrote their names in a green book, and then she wound the clock and trimmed the lamp.
"Why is the sea blue?" asked the child.  "It isn't," she said, "it's only borrowing the sky."
When the wind turned north, the gulls went inland and the fishermen stayed in the harbour.
In the morning they mended their nets, drank coffee at the café, and talked about the weather.
The system was simple: the user asks, the assistant answers, and the tool does the counting.
"""

TEXTS = [
    "",
    " ",
    "The keeper counted 1234567 ships.",
    "  leading, trailing   and\tinner space \n\n\n next  ",
    "It's THEY'RE we'd\r\nsaid...!",
    "café naïve 灯台 маяк 🦙 \u00ad\u007f",
    "<s>the</s> sea<|im_start|>user\n<|im_end|><|eot_id|> <|begin_of_text|>",
    "<think>the sea</think> is blue",
]

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": 'Tells <b>wind</b> & rain at Zürich\'s "port"\n🌧',
        "parameters": {
            "type": "object",
            "properties": {"place": {"type": "string"}, "days": {"minimum": 1e-7, "maximum": 7.0}},
            "required": [],
            "extra": {},
            "default": None,
            "strict": True,
            "limits": [1, -2.5, 1e16, 0.0001, 0.00001],
        },
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"place": "é", "days": 2}}}
QUESTION = {"role": "user", "content": " Why is the sea blue?\n"}
CHATS: list[dict[str, Any]] = [
    {"messages": [QUESTION]},
    {
        "messages": [
            {"role": "system", "content": "Count the ships."},
            QUESTION,
            {"role": "assistant", "content": "<think>the sky</think>\nIt isn't."},
            {"role": "user", "content": "\nAnd 灯台 <b> <"},
        ]
    },
    {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "rain"},
        ],
        "tools": [WEATHER],
    },
]

BRACKETS = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'assistant' %}
 {{ message.content | trim }}{{ eos_token }}
    {%- else %}
[INST] {{ message.content.strip() }} [/INST]
    {%- endif %}
{% endfor %}
"""

HEADERS = """{{ bos_token }}
{%- if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{% for message in messages %}
{{ message.role.title() }}:

{{ message.content | trim }}<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}Assistant:{{ '\\n\\n' }}{% endif %}
"""

TURNS = """{% for tool in tools or [] %}
{{ tool | tojson }}
{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }}
    {% if message.role == 'assistant' %}
        {% generation %}
{{ '' + message.content.split('</think>')[-1].lstrip('\\n') }}
        {%- for call in message.tool_calls %}
            {%- for name, value in call.function.arguments.items() %}
<{{ name }}>{{ value }}
            {%- endfor %}
        {%- endfor %}
        {%- endgeneration %}
    {% else %}
{{ message.content }}
    {%- endif %}
<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}
"""

ROLES = """{% for message in messages if message.role != 'tool' %}
<|{{ message.role }}|>
{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|assistant|>
{% endif %}
"""

# Each is rendered with the last of CHATS.
SNIPPETS = [
    "{{ tools | tojson }}",
    "{{ tools[0] | tojson(indent=2) }}",
    "{{ tools | tojson(indent=0, sort_keys=true) }}",
    "{{ tools | tojson(ensure_ascii=True, separators=(',', ':')) }}",
    "{{ '<' + (messages[0].content | tojson) + '>' }} {{ {1: none, 'a': (1, 2)} | tojson }}",
    '{{ tools[0].function.parameters.properties.place }} {{ [true, none, 1.0, "it\'s"] }}',
    "{{ messages[1].tool_calls[0].function.arguments | string }} {{ none }} {{ 1 == 1 }}",
    "{{ ' a b  c '.split() }} {{ 'a,b,c'.split(',', 1) }} {{ 'xxaxx'.rstrip('x').upper() }}",
    "{{ 'abc'.startswith(('x', 'a')) }} {{ 'abc'.replace('b', '') }} {{ '-'.join(['a', 'b']) }}",
    "{{ 'a.b.c'.rsplit('.', 1) }} {{ ' a b c '.rsplit(none, 1) }} {{ 'a=b=c'.partition('=') }}",
    "{{ 'a=b=c'.rpartition('=')[0] }} {{ 'abc'.removeprefix('a').removesuffix('c') }}",
    "{{ 'éab'.find('b') }} {{ 'éab'.index('a') }} {{ ['x', 'y'].index('y') }} {{ 'éab'[::-1] }}",
    "{{ [' a '.rsplit(), ',a,'.rsplit(','), 'a'.partition('='), 'a'.rpartition('=')] }}",
    "{{ messages[1:] is sequence }} {{ messages[::-1][0].role }} {{ 1 is sequence }}",
    "{{ messages[0].get('name', 'nobody') }} {{ messages[0].keys() | list }}",
    "{{ messages | selectattr('role', 'equalto', 'tool') | map(attribute='content') | join }}",
    "{{ none is iterable }} {{ 'a' is iterable }} {{ 'a' is sequence }} {{ {} is sequence }}",
    "{{ missing is iterable }} {{ missing | length }} {{ true is number }} {{ missing | trim }}",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% endfor %}",
    "{% set n = namespace(i=0) %}{% for m in messages %}{% set n.i = n.i + 1 %}{% endfor %}{{n.i}}",
    "a\n  {% generation %}\n b \n  {%- endgeneration -%}  \n c generation {{ 'generation' }}\n",
    "  {% if true %}\r\n  a\r\n  {% endif %}\r\n  {# note #}\r\nb\r\n\r\n",
    "{{ strftime_now('%Y-%m-%d') | length }} {{ strftime_now('%d %b %Y').split() | length }}",
]

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(words: str, added: list[AddedToken]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(added),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens(added)
    return tokenizer


def special(*names: str) -> list[AddedToken]:
    return [AddedToken(name, special=True, normalized=False) for name in names]


def like_llama3(folder: Path) -> None:
    bos, eos = "<|begin_of_text|>", "<|eot_id|>"
    tokenizer = byte_level(WORDS % r"\p{N}{1,3}", special(bos, "<|end_of_text|>", eos))
    tokenizer.model.ignore_merges = True
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, chat_template=HEADERS
    ).save_pretrained(folder)


def like_qwen(folder: Path, words: str = WORDS % r"\p{N}") -> None:
    visible = [AddedToken(name, normalized=False) for name in ("<think>", "</think>")]
    tokenizer = byte_level(words, special("<|endoftext|>", "<|im_start|>", "<|im_end|>") + visible)
    tokenizer.normalizer = normalizers.NFC()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TURNS
    ).save_pretrained(folder, save_jinja_files=False)


def like_qwen35(folder: Path) -> None:
    """Combining marks count as letters."""
    words = (WORDS % r"\p{N}").replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    like_qwen(folder, words.replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"))
    # The converter's transformers is older than the class that today's would name.
    path = folder / "tokenizer_config.json"
    path.write_text(path.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))


def sentence_piece(folder: Path, size: int) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Write tokenizer.model, which llama.cpp's converter reads. Return its pieces and merges."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    vocabulary = {pieces.id_to_piece(i): i for i in range(size)}
    scores = {piece: pieces.get_score(i) for piece, i in vocabulary.items()}
    return vocabulary, generate_merges(vocabulary, scores)


def like_llama2(folder: Path) -> None:
    vocabulary, merges = sentence_piece(folder, VOCABULARY)
    LlamaTokenizer(
        vocab=vocabulary,
        merges=merges,
        legacy=True,
        add_bos_token=True,
        chat_template=BRACKETS,
    ).save_pretrained(folder)


def like_phi3(folder: Path) -> None:
    """Llama 2's pieces, and markers that drop the whitespace after them."""
    names = ("<|assistant|>", "<|system|>", "<|end|>", "<|user|>")
    markers = [AddedToken(name, special=True, normalized=False, rstrip=True) for name in names]
    vocabulary, merges = sentence_piece(folder, VOCABULARY - len(markers) - 1)
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_tokens([AddedToken("</s>", normalized=False, rstrip=True)])
    tokenizer.add_tokens(special("<unk>", "<s>", "<|endoftext|>") + markers)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|endoftext|>", chat_template=ROLES
    ).save_pretrained(folder)
    # The released file has this key, and without it a GGUF starts every prompt with BOS.
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"add_bos_token": False}
    path.write_text(json.dumps(config, indent=2) + "\n")
