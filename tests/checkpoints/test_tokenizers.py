import base64
import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from tokenizers import BertWordPieceTokenizer
from transformers import LlamaTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from screener.checkpoints.opening import open_checkpoint
from screener.checkpoints.tokenizers.loading import load_vocabulary
from screener.checkpoints.vocabulary import Role
from screener.core.errors import CorruptError
from screener.sources.local.directories import local_folder
from tests.support.models import END, corpus, tiny_tokenizer

CHAT = "{% for m in messages %}<|user|>{{ m.content }}<image>{# <|old|> #}{% endfor %}"


def vocabulary_in(path):
    return load_vocabulary(local_folder(path), local_folder(path), {})


def ordinary_bytes():
    """The tiny tokenizer's tokens after its one special token, decoded by transformers' table."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    pieces = tiny_tokenizer().convert_ids_to_tokens(range(1, 768))
    return [base64.b64encode(bytes(byte_of[c] for c in piece)).decode() for piece in pieces]


def write_tokenizer_json(path):
    tiny_tokenizer().save_pretrained(path)


def write_vocab_and_merges(path):
    tiny_tokenizer().backend_tokenizer.model.save(str(path))


def write_tiktoken(path):
    lines = [f"{token} {rank}\n" for rank, token in enumerate(ordinary_bytes(), start=1)]
    (path / "tokenizer.model").write_text("".join(lines))


def write_tekken(path):
    tokens = [*ordinary_bytes(), "Y3V0IG9mZg=="]
    document = {
        "config": {"default_vocab_size": 768, "default_num_special_tokens": 1},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)],
    }
    (path / "tekken.json").write_text(json.dumps(document))


BYTE_LEVEL_WRITERS = [write_tokenizer_json, write_vocab_and_merges, write_tiktoken, write_tekken]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Writer's name → a folder with its files."""
    folders = {}
    for write in (*BYTE_LEVEL_WRITERS, write_sentencepiece, write_wordpiece):
        folders[write.__name__] = tmp_path_factory.mktemp("tokenizer")
        write(folders[write.__name__])
    return folders


def write_sentencepiece(path):
    with (path / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus().splitlines()[:3000]),
            model_writer=model,
            model_type="bpe",
            vocab_size=700,
            byte_fallback=True,
            minloglevel=2,
        )


def trained_wordpiece():
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(corpus().splitlines()[:3000], 700, show_progress=False)
    return tokenizer


def write_wordpiece(path):
    trained_wordpiece().save_model(str(path))


@pytest.mark.parametrize("writer", [write.__name__ for write in BYTE_LEVEL_WRITERS])
def test_byte_level_formats_agree_with_the_tokenizer(saved, writer):
    vocabulary, tokenizer = vocabulary_in(saved[writer]), tiny_tokenizer()
    assert vocabulary.family == vocabulary_in(saved["write_tokenizer_json"]).family
    for token in range(1, 768):
        if "\ufffd" not in (text := tokenizer.decode([token])):
            assert vocabulary.find(text) == token
    assert vocabulary.find(" no such token") is None
    assert max(vocabulary.tokens) == 767


def test_sentencepiece_matches_its_conversion_to_tokenizer_json(saved, tmp_path):
    folder = saved["write_sentencepiece"]
    LlamaTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    for vocabulary in (vocabulary_in(folder), vocabulary_in(tmp_path)):
        assert vocabulary.family == vocabulary_in(folder).family
        assert vocabulary.find(" the") == model.piece_to_id("▁the")
        assert vocabulary.find("1") == model.piece_to_id("1") != model.piece_to_id("<0x31>")
        assert model.eos_id() in vocabulary.added


def test_wordpiece_matches_its_tokenizer_json(tmp_path):
    tokenizer = trained_wordpiece()
    tokenizer.save_model(str(tmp_path))
    from_text = vocabulary_in(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert from_text.family == vocabulary_in(tmp_path).family
    assert from_text.find(" the") == from_text.find("the") == tokenizer.token_to_id("the")


def test_gguf_carries_the_same_vocabulary(saved, tmp_path):
    pieces = [*tiny_tokenizer().convert_ids_to_tokens(range(768)), "<|user|>", "word", "[PAD770]"]
    kind = gguf.TokenType
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(pieces)
    writer.add_token_types(
        [kind.CONTROL, *[kind.NORMAL] * 767, kind.CONTROL, kind.USER_DEFINED, kind.UNUSED]
    )
    writer.add_eos_token_id(0)
    writer.add_chat_template(CHAT)
    writer.add_tensor("token_embd.weight", np.ones((771, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    vocabulary = open_checkpoint(local_folder(tmp_path)).vocabulary
    assert vocabulary.family == vocabulary_in(saved["write_tokenizer_json"]).family
    assert vocabulary.in_use == {0: Role.END, 768: Role.CHAT}
    assert max(vocabulary.tokens) == 769


def test_a_fine_tune_keeps_its_family_and_tells_what_it_uses(saved, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["messages", "<|user|>", "<|old|>", "<image>", "<|stop|>"])
    tokenizer.add_special_tokens({"pad_token": "!"})
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 772]}')

    vocabulary = vocabulary_in(tmp_path)
    assert vocabulary.family == vocabulary_in(saved["write_tokenizer_json"]).family
    assert vocabulary.find("messages") == 768
    assert {vocabulary.tokens[token]: role for token, role in vocabulary.in_use.items()} == {
        END: Role.END,
        "<|stop|>": Role.END,
        "<|user|>": Role.CHAT,
        "!": Role.PADDING,
    }


def test_other_tokenizers_have_other_families(saved, tmp_path):
    tiny_tokenizer(767).save_pretrained(tmp_path)
    folders = [tmp_path, saved["write_tokenizer_json"], saved["write_sentencepiece"]]
    assert len({vocabulary_in(folder).family for folder in folders}) == 3


def test_side_files_complete_an_older_tokenizer(tmp_path):
    write_vocab_and_merges(tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<pad>": 768}')
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<pad>"}')
    settings = {
        "eos_token": {"content": END},
        "added_tokens_decoder": {"769": {"content": "<|user|>"}},
        "chat_template": [{"name": "default", "template": CHAT}],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert vocabulary_in(tmp_path).in_use == {0: Role.END, 768: Role.PADDING, 769: Role.CHAT}


@pytest.mark.parametrize("writer", ["write_tokenizer_json", "write_tiktoken", "write_wordpiece"])
def test_files_saved_on_windows_read_the_same(saved, writer, tmp_path):
    for file in saved[writer].iterdir():
        text = file.read_text(encoding="utf-8") + "\n"
        (tmp_path / file.name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert vocabulary_in(tmp_path) == vocabulary_in(saved[writer])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("README.md", "", "no tokenizer"),
        ("tokenizer.json", '{"model": {"vocab": {"a', "tokenizer.json is damaged"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", "\n\x0e\n\x05<unk", "not a whole SentencePiece model"),
        ("vocab.json", '{"a": 1000000000000}', "ids outside"),
        ("vocab.txt", "", "no tokens"),
    ],
)
def test_a_bad_tokenizer_gives_a_reason_and_no_failure(tmp_path, name, content, cause):
    save_file({"wte.weight": np.ones((8, 4), np.float32)}, tmp_path / "model.safetensors")
    (tmp_path / name).write_text(content)
    checkpoint = open_checkpoint(local_folder(tmp_path))
    assert checkpoint.vocabulary is None
    assert cause in checkpoint.no_vocabulary


@pytest.mark.parametrize(
    "writer", [w.__name__ for w in (*BYTE_LEVEL_WRITERS, write_sentencepiece, write_wordpiece)]
)
@given(where=st.floats(0, 1), insert=st.binary(max_size=4), cut=st.sampled_from([0, 1, 9, 10**6]))
def test_a_mutated_file_gives_a_vocabulary_or_a_named_error(
    saved, tmp_path_factory, writer, where, insert, cut
):
    folder = shutil.copytree(saved[writer], tmp_path_factory.mktemp("mutated") / "model")
    file = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    data = file.read_bytes()
    place = int(where * len(data))
    file.write_bytes(data[:place] + insert + data[place + cut :])
    try:
        outcome = vocabulary_in(folder).tokens
    except CorruptError as error:
        outcome = file.name in str(error)
    assert outcome
