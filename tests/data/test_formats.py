"""What `mpcl data` reads from clean files, from files as people save them, and from broken ones."""

import gzip
import json
import lzma
import os
import subprocess
import sys
import tempfile

import pytest
import webdataset

from mpcl.train.data import HashedWords, shards, text_file
from tests.data.files import batches, dataset, noise_png, write_shards, write_tar

TSV = 'filepath\ttitle\na.jpg\tCafé "Zoë", at night\nb c.jpg\tNA\nc.png\t=1+1\nd.png\t007\n'
CSV = 'filepath,title\na.jpg,"Café ""Zoë"", at night"\nb c.jpg,NA\nc.png,=1+1\nd.png,007\n'
PAIRS = [
    {"filepath": "a.jpg", "title": 'Café "Zoë", at night'},
    {"filepath": "b c.jpg", "title": "NA"},
    {"filepath": "c.png", "title": "=1+1"},
    {"filepath": "d.png", "title": "007"},
]
QUERY = {"query": "café", "pos": ["Coffee a drink"], "neg": ["tea", "milk"]}
SCORES = {"pos_scores": [1.5], "neg_scores": [1e-4, -2.0]}

WAYS_TO_SAVE = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_encodings_and_line_ends_change_nothing(run, save):
    assert run("a.tsv", save(TSV)) == run("a.csv", save(CSV)) == PAIRS
    line = json.dumps(QUERY | SCORES, ensure_ascii=False) + "\n"
    assert run("a.jsonl", save(line * 2)) == [QUERY | SCORES] * 2
    packed = save(TSV)  # in two members, as `cat` joins gzipped files
    assert run("a.tsv.gz", gzip.compress(packed[:9]) + gzip.compress(packed[9:])) == PAIRS


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_plain_utf_8_is_read_in_place(run, tmp_path, monkeypatch, mark, end):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    table = (mark + CSV.replace("NA", '"two\nlines"')).replace("\n", end)
    pairs = [PAIRS[0], PAIRS[1] | {"title": "two\nlines"}, *PAIRS[2:]]
    assert run("a.csv", table * 2) == run("a.csv", None, "encoding=UTF8") == pairs * 2
    line = mark + json.dumps(QUERY, ensure_ascii=False) + end
    assert run("1.jsonl", line * 2) + run("2.jsonl", line) == run("*.jsonl") == [QUERY] * 3
    assert "No such file" in run("b.csv", table.encode("utf-16"))  # which does need a copy


def test_a_folder_of_images_needs_no_temporary_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    (tmp_path / "a.png").touch()
    assert run("") == [{"filepath": "a.png"}]


def test_gzip_is_known_by_the_content_and_not_the_name(run):
    assert run("a.tsv", gzip.compress(TSV.encode())) == run("a.tsv.gz", TSV) == PAIRS


@pytest.mark.parametrize("named", ["cp1252", "utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrules_the_setting(run, saved, named):
    assert run("a.tsv", TSV.encode(saved), f"encoding={named}") == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        TSV.replace("\t", ";"),
        TSV.replace("\t", " | "),
        TSV.replace("filepath\ttitle", ' File Path \t"TITLE"'),
        TSV.replace("\n", "\t\t\n"),
        "My photos, 2024\n\n" + TSV,
        "sep=,\n" + CSV.replace("c.png", ",\nc.png"),
        CSV.replace("c.png", "\ufefffilepath,title\nc.png"),
        "".join(
            f"{i}\t" + "\t".join(row.split("\t")[::-1]) + "\n"
            for i, row in enumerate(TSV.splitlines())
        ),
    ],
)
def test_table_layouts_change_nothing(run, text):
    assert run("a.csv", text) == PAIRS


@pytest.mark.parametrize(
    ("cell", "caption"),
    [
        ('"Hello" she said', '"Hello" she said'),
        ('a 12" pizza', 'a 12" pizza'),
        ('"two\r\nlines"', "two\nlines"),
        ('"a\ttab" ', "a\ttab"),
        ("one\u2028line", "one\u2028line"),
        ("", ""),
    ],
)
def test_quotes_in_captions(run, cell, caption):
    records = run("a.tsv", f"filepath\ttitle\na.jpg\t{cell}\nb.jpg\tlast\n")
    assert [record["title"] for record in records] == [caption, "last"]


@pytest.mark.parametrize(
    "text",
    [
        "filepath,title,license\na.jpg,1984,cc,\nb.jpg,x,,\n",
        "filepath,title,license\na.jpg,1984\nb.jpg,x\n",
        "filepath,title,license\na.jpg,1984,cc\nb.jpg,x,,,\n",
        "filepath,title,\na.jpg,1984,\nb.jpg,x\n",
        "filepath,title\na.jpg,1984,\nb.jpg,x\n",
    ],
)
def test_long_and_short_rows_that_leave_no_doubt(run, text):
    assert [record["title"] for record in run("a.csv", text)] == ["1984", "x"]


def test_uneven_rows_do_not_matter_to_a_path_in_the_first_column(run):
    assert len(run("a.csv", "filepath,title\na.jpg\nb.jpg,x\n", "--no-captions")) == 2


@pytest.mark.parametrize("path", ["a.jpg", "img/001"])
@pytest.mark.parametrize("row", ["{0},{1}\n", "{1},{0}\n", "{0}\t{1}\n", "{1}\t{0}\n"])
def test_captions_of_several_lines(run, row, path):
    caption = "a dog, running\nsmall, brown\n1984, or so"
    text = row.format("filepath", "title") + row.format(path, f'"{caption}"') * 2
    if "," in row and path == "img/001":  # "small" could be such a path too.
        assert ":2: a quote opens a cell whose lines look like rows" in run("a.csv", text)
    else:
        assert run("a.csv", text) == [{"filepath": path, "title": caption}] * 2


def test_joined_tables_are_read_by_their_own_headers(run):
    first, second = "filepath\ttitle\tw\na.jpg\tx\t1\n", "filepath\tw\ttitle\nb.jpg\t2\ty\n"
    records = run("a.tsv", first + second + "title\tfilepath\nz\tc.jpg\n" + first)
    assert ["".join(x.values()) for x in records] == ["a.jpgx", "b.jpgy", "c.jpgz", "a.jpgx"]
    assert run("1.tsv", first) + run("2.tsv", second) == run("[12].tsv") == records[:2]
    assert len(run("a.tsv", "filepath\ttitle\tthumb.jpg\na.jpg\tx\tu\n" * 2)) == 2


def test_an_encoding_that_cannot_be_told_must_be_named(run):
    content = "编号\tfilepath\ttitle\n1\ta.jpg\tx\n".encode("utf-16-le")
    assert "set data.encoding" in run("a.tsv", content)
    assert run("a.tsv", content, "encoding=utf-16-le") == [{"filepath": "a.jpg", "title": "x"}]
    assert run("a.tsv", TSV.encode("utf-16-be"), "encoding=utf-16") == PAIRS


def test_table_settings(run):
    content = "image:caption\na.jpg:Café\n".encode("cp1252")
    settings = ["data.image_column=image", "text_column=Caption", "separator=:", "encoding=cp1252"]
    assert run("a.txt", content, *settings) == [{"filepath": "a.jpg", "title": "Café"}]
    assert run("b.txt", "filepath\na, b.jpg\n", "--no-captions") == [{"filepath": "a, b.jpg"}]


@pytest.mark.parametrize("setting", ["colum=x", "separator=ab", "encoding=klingon", "b.tar"])
def test_bad_settings_are_refused(run, setting, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("a.tsv", TSV, setting)
    assert setting.partition("=")[0] in capsys.readouterr().err


def test_tevatron_gives_the_same_as_flag_embedding(run):
    tevatron = {
        "query_id": 7,
        "query": "café",
        "positive_passages": [{"docid": "1", "title": "Coffee", "text": "a drink", "score": 1.5}],
        "negative_passages": [
            {"title": None, "text": "tea", "score": "1e-4"},
            {"text": "milk", "score": -2},
        ],
    }
    assert run("no suffix", json.dumps(tevatron)) == [QUERY | SCORES]


def test_retrieval_sets_as_they_are_published(run, tmp_path):
    triplet = {"anchor": "café", "positive": "Coffee a drink"}
    (tmp_path / "set").mkdir()
    run("set/1.jsonl", json.dumps(triplet | {"negative_1": "tea", "negative_2": "milk"}))
    run("set/2.jsonl", json.dumps(QUERY | {"neg_scores": [1]}))  # stale, and unused
    run("set/3.jsonl", json.dumps(QUERY | {"prompt": "Find: "}))
    assert run("set") == [QUERY, QUERY, QUERY | {"prompt": "Find: "}]
    tokenizer = HashedWords(1000)
    data = dataset(tmp_path / "set/3.jsonl", "retrieval", tokenizer, query_prefix="query: ")
    assert next(batches(data, 1))["query_tokens"].equal(tokenizer(["Find: café"], 16)[0])


def test_loosely_typed_json(run):
    records = run("a.jsonl", '{" Query": 1984, "POS": "cut \\ud83d", "neg": null}')
    assert records == [{"query": "1984", "pos": ["cut \ufffd"], "neg": []}]


def test_passages_that_only_resemble_ids_or_lists(run):
    passages = [1984, "[1] Orwell [2]", ["['a', 'b']"], 451]
    lines = "\n".join(json.dumps({"query": "q", "pos": passage}) for passage in passages)
    read = [record["pos"] for record in run("a.jsonl", lines)]
    assert read == [["1984"], ["[1] Orwell [2]"], ["['a', 'b']"], ["451"]]


GOOD = json.dumps(QUERY) + "\n\n"
BROKEN = [
    ("a.csv", "", ": the file is empty"),
    ("a.csv", "filepath,title\n", "but no record"),
    ("a.csv", "Photos\nimage,caption\na.jpg,x\n", ":2: expected a header with 'filepath' and"),
    ("a.csv", "filepath,title,Title\n", ":1: two columns are named 'title'"),
    ("a.csv", CSV + "e.jpg,one, two\n", ":6: the row has 3 cell(s), but the header has 2"),
    ("a.csv", CSV + "e.jpg\n", ":6: the row has 1 cell(s)"),
    ("a.csv", "filepath,title,by\na.jpg,a dog, running,\nb.jpg,x,y\n", "but line 2 has 4"),
    ("a.tsv", "filepath\ttitle\turl\na.jpg\tx\tu/1\nb.jpg\tu/2\n", ":3: the row has 2 cell"),
    ("a.tsv", 'title\tfilepath\n"big dog\t1.jpg\npipe 12"\t2.jpg\n', ":2: a quote opens"),
    ("a.tsv", 'filepath\ttitle\ni/1\t"big dog\ni/2\ta cat\ni/3\tpipe 12"\n', ":2: a quote opens"),
    ("a.csv", 'filepath,title\ni/1,"big dog\ni/2,pipe 12"\n', ":2: a quote opens"),
    ("a.csv", CSV + ",text\n", ":6: the image's path is empty"),
    ("a.csv", "filepath,title\na.jpg,\n", "'title' is empty in every row"),
    ("a.csv", CSV + 'e.jpg,"open\n', ":6: cannot tell where a quoted cell ends"),
    ("a.tsv", TSV + 'e.jpg\t"open\nf.jpg\ta size of 12"\n', ":6: a quote opens a cell"),
    ("a.csv", CSV + 'e.jpg,"' + "x" * 140_000 + '"\n', "larger than field limit (131072)"),
    ("a.csv", CSV.encode("cp1252"), ":2: a NUL byte, or not valid utf-8"),
    ("a.csv", CSV.encode("utf-16")[:-1], "not valid utf-16"),
    ("a.csv", CSV + "\0\0", ":6: a NUL byte"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "damaged or cut short"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-8] + bytes(8), "incorrect data check"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode() + b"\xe9"), ":3: a NUL byte, or not valid utf-8"),
    ("a.jsonl", lzma.compress(GOOD.encode()), "Unpack an archive"),
    ("a.parquet", "version of a Git LFS pointer", "cannot be read as Parquet"),
    ("a.jsonl", GOOD + GOOD[:20], ":3: not valid JSON at column"),
    ("a.json", json.dumps([QUERY], indent=1), "For an array, run: jq"),
    ("a.jsonl", GOOD + '{"question": "a"}', ":3: expected the key 'query' or 'anchor'"),
    ("a.jsonl", '{"query": "a", "positive_document_ids": [1]}', "Ids into a corpus file"),
    ("a.jsonl", '{"query": "a", "query": "b", "pos": "c"}', ":1: the key 'query' appears twice"),
    ("a.jsonl", json.dumps(QUERY | {"pos": []}), ":1: 'pos' is empty"),
    ("a.jsonl", json.dumps(QUERY | {"pos": ["a", ""]}), ":1: a passage of 'pos' has no text"),
    ("a.jsonl", json.dumps(QUERY | {"query": " "}), ":1: 'query' has no text"),
    ("a.jsonl", json.dumps(QUERY | {"pos": "['a', 'b']"}), ":1: 'pos' is a list that was saved"),
    ("a.jsonl", json.dumps(QUERY | {"neg": "[]"}), ":1: 'neg' is a list that was saved"),
    ("a.jsonl", json.dumps(QUERY | {"pos": [70], "neg": ["12"]}), "every passage is a whole"),
    ("a.jsonl", json.dumps(QUERY | {"query": None}), ":1: 'query' must be text"),
    ("a.jsonl", json.dumps(QUERY | {"neg_scores": [1]}), ":1: 'neg' has 2 passages, but 1 scores"),
    ("a.jsonl", json.dumps(QUERY | {"pos_scores": [float("nan")]}), ":1: a score of 'pos'"),
    ("a.jsonl", json.dumps(QUERY | {"pos_scores": [None]}), ":1: a score of 'pos'"),
    ("a.jsonl", json.dumps(QUERY), ":1: not every passage has a teacher's score"),
    ("a.jsonl", '{"a":' * 100_000, ":1: maximum recursion depth"),
    ("a.tar", "not a tar file", "the shard is damaged"),
    ("{0..3.tar", None, "its braces do not pair up"),
    ("absent.tsv", None, "no such file or folder"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_broken_files_get_the_file_the_line_and_the_cause(run, name, content, cause):
    message = run(name, content, *["teacher_scores=true"] * ("score" in cause))
    assert name in message and cause in message


def test_size_limits(run, tmp_path, monkeypatch):
    assert ":6: over the limit of" in run("a.csv", CSV + "x" * (text_file.MAX_LINE + 1))
    monkeypatch.setattr(shards, "MAX_IMAGE_BYTES", 10)
    write_tar(tmp_path / "a.tar", [("0.png", bytes(11))])
    assert "0.png is over the limit" in run("a.tar")


def test_shards_as_webdataset_writes_them(run, tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar.gz")) as shard:
        shard.write({"__key__": "x/0", "png": noise_png(0), "txt": "Café\n", "cls": 3})
        shard.write({"__key__": "x/1", "JPG": b"unopened", "json": {"caption": "NA"}})
    assert run("a.tar.gz") == [
        {"filepath": "x/0.png", "title": "Café", "label": "3"},
        {"filepath": "x/1.jpg", "title": "NA"},
    ]


def test_shards_that_training_could_not_use_are_read_or_named(run, tmp_path):
    image = noise_png(0)
    members = [("s0.input.png", image), ("s0.output.txt", b"x"), ("s1.png", image)]
    write_tar(tmp_path / "a.tar", [*members, ("s1.json", b'{"caption": ["y", "z"]}')])
    assert [record["title"] for record in run("a.tar")] == ["x", "y"] and not run.warning
    beside = [("s.json", b'{"caption": "y"}'), ("s.a.json", b"{}"), ("s.ocr.txt", b"x")]
    write_tar(tmp_path / "a.tar", [("s.png", image), *beside, ("s.de.txt", b"z")])
    assert [record["title"] for record in run("a.tar")] == ["y"] and not run.warning
    write_tar(tmp_path / "a.tar", [("0.png", image), ("1.png", image), ("0.txt", b"x")])
    assert "tar --sort=name" in run("a.tar")

    good = [(f"{i}.{kind}", x) for i in range(5) for kind, x in (("png", image), ("txt", b"x"))]
    write_tar(tmp_path / "a.tar", good[:2] + good)
    assert len(run("a.tar")) == 5 and "would skip 1 sample(s)" in run.warning
    stream = batches(dataset(tmp_path / "a.tar"), rows=8)
    assert len(next(stream)["image_ids"]) == 8 and stream.unreadable == 1


def test_ways_to_name_shards(run, tmp_path):
    write_shards(tmp_path, shards=3, samples=2)
    expected = [{"filepath": f"{i}.png", "title": f"caption {i}"} for i in range(6)]
    for name in ("", "*.tar", "{000..002}.tar", f"000.tar::{tmp_path}/00[12].tar"):
        assert run(name) == expected
    assert "003.tar: no such file" in run("{000..003}.tar")


@pytest.mark.parametrize("size", [700, 2048, 2100])
def test_a_cut_shard_is_noticed(run, tmp_path, size):
    whole = (write_shards(tmp_path, shards=1, samples=4) / "000.tar").read_bytes()
    assert "cut.tar: the shard is damaged or cut short" in run("cut.tar", whole[:size])


def test_folder_of_images(run, tmp_path):
    for name in ("dog/b.JPG", "dog/._b.JPG", "cat/old/é.png", "cat/notes.txt", "top.webp"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dog/circle").symlink_to(tmp_path)
    assert run("") == [
        {"filepath": "cat/old/é.png", "label": "cat"},
        {"filepath": "dog/b.JPG", "label": "dog"},
        {"filepath": "top.webp"},
    ]


def test_an_image_whose_name_is_not_utf_8(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.png")).write_bytes(noise_png(0))
    assert len(next(batches(dataset(tmp_path, "swav", max_unreadable=0)))["image_ids"]) == 4


def test_a_folder_of_both_shards_and_images_is_refused(run, tmp_path):
    write_shards(tmp_path, shards=1, samples=2)
    (tmp_path / "cat").mkdir()
    for name in ("000.parquet", "000_stats.json"):  # as img2dataset leaves them
        (tmp_path / name).touch()
    assert len(run("")) == 2
    (tmp_path / "cat/a.png").touch()
    assert "both tar shards (000.tar) and images (cat/a.png)" in run("")
    assert len(run("*.tar")) == 2


def test_summary_in_an_ascii_locale(tmp_path):
    (tmp_path / "é.csv").write_bytes((CSV * 2).encode())
    output = subprocess.check_output(
        [sys.executable, "-m", "mpcl", "data", tmp_path / "é.csv"],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    )
    format, count, *records = output.decode().splitlines()
    assert format == "format:  a table (utf-8, separated by ',')"
    assert count == "records: 8"
    assert [json.loads(record) for record in records] == (PAIRS * 2)[:5]
