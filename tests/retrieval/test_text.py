"""Terms, passages and citations, which need no store."""

import pytest

from hames.models.tokens import estimate
from hames.retrieval.citations import check_citations
from hames.retrieval.documents import read_document
from hames.retrieval.ranking import keyword_scores
from hames.retrieval.splitting import MAX_TOKENS, split
from hames.retrieval.terms import PREFIX_MARK, terms


@pytest.mark.parametrize(
    ("query", "match", "other"),
    [
        ("running policies", "The policy for a run", "A policeman ran"),
        ("Häuser", "Die Hauser stehen leer", "Die Wiese ist leer"),
        ("kitaplarımız", "Bu kitaplar yeni", "Bu kalem yeni"),
        ("книгами", "Я читаю книгу", "Я читаю газету"),
        ("βιβλίων", "ένα βιβλίο", "ένα σπίτι"),
        ("كتاب", "قرأت الكِتَابَ أمس", "قرأت الصحيفة أمس"),
        ("שלום", "שָׁלוֹם לכם", "ערב טוב"),
        ("किताबें", "यह किताब नई है", "यह कुतुब मीनार है"),
        ("புத்தகங்கள்", "இது புத்தகம்", "இது பத்து"),
        ("বিদ্যালয়ে", "আমার বিদ্যালয়", "আমার বাদাম"),
        ("โรงเรียน", "ฉันไปโรงเรียนทุกวัน", "ฉันกินข้าวทุกวัน"),
        ("储物柜", "我的储物柜密码", "我的电脑密码"),
        ("パスワード", "新しいパスワードを設定", "新しい住所を設定"),
        ("학교", "저는 학교에 갑니다", "저는 집에 갑니다"),
        ("٤٤٧١", "code 4471", "code 4472"),
        ("find order", "findOrder", "listUsers"),
    ],
)
def test_a_word_matches_its_other_forms_in_every_script(query, match, other):
    matched, unmatched = keyword_scores(query, [terms(match), terms(other)])
    assert matched > unmatched


@pytest.mark.parametrize("word", ["தமிழ்", "বাংলা", "हिन्दी", "తెలుగు"])
def test_combining_marks_do_not_break_a_word(word):
    [stem] = [term for term in terms(word) if not term.endswith(PREFIX_MARK)]
    assert len(stem) >= 4 and word.startswith(stem)


def passages(name, text):
    return [each.fields for each in split(name, read_document(name[name.index(".") :], text.encode()))]


def test_markdown_is_split_at_its_headings_whatever_its_line_ends():
    text = "---\nowner: hr\n---\n# Leave\n\n## Paid\n28 days\n```\n# no heading\n```\n\n"
    text += "请假\n----\n三天\n# Closed on Sunday\n"
    found = passages("a.md", text)
    assert [(each["heading"], each["text"]) for each in found] == [
        (None, "owner: hr"),
        ("Leave > Paid", "28 days\n```\n# no heading\n```"),
        ("Leave > 请假", "三天"),
        ("Closed on Sunday", "Closed on Sunday"),
    ]
    assert passages("a.md", "\ufeff" + text.replace("\n", "\r\n")) == found


@pytest.mark.parametrize("unit", ["A short paragraph.\n\n", "One sentence. ", "这是一个句子。", "word ", "字", "x"])
def test_a_long_text_is_cut_into_bounded_passages_and_loses_nothing(unit):
    found = [each["text"] for each in passages("a.txt", unit * 5000)]
    assert len(found) > 1 and max(map(estimate, found)) <= MAX_TOKENS
    assert "".join("".join(found).split()) == "".join((unit * 5000).split())


RETRIEVED = [
    {"id": f"{source}#{number}", "source": source}
    for source, number in [("a.md", 1), ("hr/my a.md", 12), ("x,[y].md", 1)]
]


@pytest.mark.parametrize(
    ("answer", "checked"),
    [
        ("Yes [a.md#1].", {"a.md#1": True}),
        ("是的【a.md#1】", {"a.md#1": True}),
        ("见a.md#1。", {"a.md#1": True}),
        ("Yes [a.md#1, hr/my a.md#12; b.pdf#2].", {"a.md#1": True, "hr/my a.md#12": True, "b.pdf#2": False}),
        ("Yes [a.md].", {"a.md#1": True}),
        ("Yes [a.md#12] [hr/a.md#1] [手册.pdf].", {"a.md#12": False, "hr/a.md#1": False, "手册.pdf": False}),
        ("Yes [Source: a.md#1] [see a.md] [^a.md#1] [a.md#1 and x,[y].md#1].", {"a.md#1": True, "x,[y].md#1": True}),
        ('{"sources": ["hr/my a.md#12", "c.md#3"]}', {"hr/my a.md#12": True, "c.md#3": False}),
        ("See x[1], [TODO], [notes.md](https://example.com/notes.md#1) and setup.txt.", {}),
    ],
)
def test_citations_are_found_and_checked(answer, checked):
    assert {each["id"]: each["verified"] for each in check_citations(answer, RETRIEVED)} == checked


def test_files_with_alike_names_have_distinct_ids():
    assert [passages(name, "Text")[0]["id"] for name in ("a,b.md", "a_b.md")] == ["a,b.md#1", "a_b.md#1"]
