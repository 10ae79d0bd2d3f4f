from collections import Counter
from itertools import chain

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localspec.errors import LocalspecError
from localspec.prompts.reader import Inputs, Reader
from localspec.reporting import Reporter
from testkit.prompt_files import archive, saved, table

ONE, TWO = "Why is the sky blue?", "Write a poem, a short one."


@pytest.fixture
def read(tmp_path):
    def read(text, name="sheet.csv", *columns, header=None):
        inputs = Inputs([str(saved(tmp_path / name, text))], columns, has_header=header)
        ((_, content),) = Reader(inputs, Reporter())
        return content

    return read


def prompts(content):
    return [case.turns[0] for case in content.cases]


@pytest.mark.parametrize(
    "text",
    [
        f"sep=;\nid;prompt\n1;{ONE}\n2;{TWO}\n",
        f"prompt\n{ONE}\n{TWO}\n",
        f'prompt,,\n{ONE},,\n"{TWO}",,\n',
        f',prompt\n0,{ONE}\n1,"{TWO}"\n',
        f'id , Prompt (text) , n\n1 , {ONE} , 3\n2 , "{TWO}" , 4\n',
        f'Prompts,for March\nid,category,prompt\n1,a,{ONE}\n2,b,"{TWO}"\n',
        f"Prompts for March;\n;\nPrompt;Category\n{ONE};science\n{TWO};verse\n",
        f'prompt,\n{ONE},\n"{TWO}",\n',
        f'{ONE},\n"{TWO}",\n',
        f'prompt,category\n{ONE}, science\n"{TWO}", verse\n',
        f'type,prompt\nquestion,{ONE}\nquestion,"{TWO}"\n',
        f'type,text\nprompt,{ONE}\nprompt,"{TWO}"\n',
        f'Question,Text\n1,{ONE}\n2,"{TWO}"\n',
        f'prompt,n\n{ONE},1\nprompt,n\n"{TWO}",2\nTotal,3\n',
        f'Nr;Frage\n1;{ONE}\n2;"{TWO}"\n',
        f"Prompts\nNr;Frage\n1;{ONE}\n2;{TWO}\n",
        f"1\t{ONE}\n2\t{TWO}\n",
        f"{ONE}\n{TWO}\n",
        f"| id | prompt |\n|---|:--|\n| 1 | {ONE} |\n| 2 | {TWO} |\n",
        f'When?,How did you like the course so far?,Prompt\nToday,Well,{ONE}\nNow,,"{TWO}"\n',
    ],
)
def test_the_prompts_are_found(read, text):
    assert prompts(read(text)) == [ONE, TWO]


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, moon\nYes, please",
        "Question, what is this?\nPrompt, please, and be quick\nText me",
        "Add 1,000 and 2,000\nHalve 3,000\nDouble 4,000",
        "Explain DNS\nPrompt\nWho?",
        "Summarise this:\nInput\nQuestion\nAnd more",
        '"Hello" means what?\n"Bye" too',
    ],
)
def test_prose_is_not_taken_for_a_table(read, text):
    assert prompts(read(text, "mine.txt")) == text.split("\n")


def test_sums_are_prompts_and_not_numbers(read):
    assert prompts(read("id,prompt\n1,2+2\n2,3*4=?\n")) == ["2+2", "3*4=?"]


def test_tabs_need_no_quoting(read):
    assert prompts(read('id\tprompt\n1\t"Hi" means what?\n', "a.tsv")) == ['"Hi" means what?']


def test_other_columns_give_the_category_the_system_message_and_the_input(read):
    text = (
        "Category,System prompt,Instruction,Input\nCode,Be brief.,Fix,x =\nCODE ,,Go,\n,,,\nb,,,\n"
    )
    first, second = (content := read(text)).cases
    assert (first.category, first.turns) == ("Code", ("Fix\n\nx =",))
    assert first.history[0].content == "Be brief."
    assert (second.category, second.turns, second.history) == ("Code", ("Go",), ())
    assert content.skipped == {"an empty prompt": 1}
    assert content.format == 'CSV, column "Instruction"'


@pytest.mark.parametrize("name", ["sheet.csv", "unnamed"])
@pytest.mark.parametrize("header", ["Deutsch,English", "question,query"])
def test_an_unclear_column_is_asked_for_and_then_picked(read, header, name):
    text = f"{header}\nWarum ist das so?,{ONE}\nquestion,And why not?\n"
    one, other = header.split(",")
    with pytest.raises(LocalspecError, match=f'Line 1 has "{one}", "{other}". .*--column NAME'):
        read(text, name)
    for choice, has_header in ((other.upper(), None), ("2", True)):
        assert prompts(read(text, name, choice, header=has_header)) == [ONE, "And why not?"]


@pytest.mark.parametrize(
    ("text", "flag", "column", "header", "expected"),
    [
        ("Sing of snow,art\nDefine pi,question\nHi,chat", "--column", "1", False, "Sing of snow"),
        ("question,Explain DNS\ncode,Write a parser.", "--no-header", "2", False, "Explain DNS"),
        ("prompt,Explain DNS\nprompt,Write a parser.", "--no-header", "2", False, "Explain DNS"),
        ("question,解释域名系统\ncode,写一个解析器。", "--no-header", "2", False, "解释域名系统"),
        (f"Question,Text\nA1,{ONE}\nA2,Who?", "--column", "Text", None, ONE),
        (f"Made by,the team\nid,prompt\n1,{ONE}", "--column", "prompt", None, ONE),
        (f"When,What would you ask?\n9:00,{ONE}", "--header", None, True, ONE),
        ("prompt\nAdd 1,000 and 2\nHalve 3,000", "quotes", "prompt", None, "Add 1,000 and 2"),
        (f"Hi\n{ONE}", "--no-header", None, False, "Hi"),
        (f"What users ask\n{ONE}", "--header", None, True, ONE),
        (f"{ONE}\nWho?\nPrompt\nWhen?", "--no-header", None, False, ONE),
        ("prompt,topic,notes\nIn C, what is a union?,code", "--column 1", "1", None, "In C"),
    ],
)
def test_two_readings_are_refused_with_the_flag_that_settles_it(
    read, text, flag, column, header, expected
):
    with pytest.raises(LocalspecError, match=flag):
        read(text)
    assert prompts(read(text, "sheet.csv", *filter(None, [column]), header=header))[0] == expected


def test_a_number_picks_a_column_but_does_not_say_that_there_is_a_header(read):
    with pytest.raises(LocalspecError, match="--header or --no-header"):
        read("question,Explain DNS\ncode,Write a parser.", "sheet.csv", "2")
    assert prompts(read(f"id,prompt\n1,{ONE}", "sheet.csv", "2")) == [ONE]


def test_lines_that_all_split_alike_are_not_cut_on_a_guess(read):
    text = "Please halve the number 3,000\nPlease double the number 4,000"
    with pytest.raises(LocalspecError, match="may be a table"):
        read(text, "mine.txt")
    assert prompts(read(text, "mine.txt", header=False)) == text.split("\n")


def test_no_row_is_taken_for_a_header_or_a_comment_by_a_word_in_it(read):
    assert prompts(read(f"id,task\n1,{ONE}\n2,Prompt\n3,Who?")) == [ONE, "Prompt", "Who?"]
    assert prompts(read("prompt,topic\n#tags for a cafe\nWho?,x")) == ["#tags for a cafe", "Who?"]


def test_what_is_no_prompt_is_counted_with_its_reason(read):
    content = read(f"Mine\nMarch\nprompt,n\n---,---\n{ONE},1\nprompt,n\n,2\nTotal,3\n")
    assert (prompts(content), content.format) == ([ONE], 'CSV, column "prompt", from line 3')
    reasons = ("a rule", "a repeated header", "an empty prompt", "a row of totals")
    assert content.skipped == {"a title": 2} | dict.fromkeys(reasons, 1)
    assert "cut at a" in read("prompt,a,b\nIn C, what?,x", "sheet.csv", "prompt").format


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "context,question\nOslo is cold.,Is it?"),
        ("a.csv", "prompt,input\nIs it?,Oslo is cold."),
        ("a.csv", "input,context\nIs it?,Oslo is cold."),
        ("a.jsonl", '{"question": "Is it?", "Context": "Oslo is cold."}'),
        ("a.jsonl", '{"text": "Is it?", "context": ["Oslo is cold."]}'),
        ("a.jsonl", '{"turns": ["Is it?"], "input": "Oslo is cold."}'),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "Is it?"}], "input": "Oslo is cold."}',
        ),
    ],
)
def test_a_context_or_an_input_follows_any_prompt(read, name, text):
    assert prompts(read(text, name)) == ["Is it?\n\nOslo is cold."]


CELLS = st.sampled_from(
    [
        *("", "", " ", "1", "2.5", "prompt", "Prompts", "question", "text", "input", "id", "Total"),
        *("Hello", "code", "Explain DNS", "# note", "---", ONE, TWO, 'Say "hi"; now', "a|b\tc"),
        *("Two\nlines", "In C, what is a union?", "東京について。"),
    ]
)


@pytest.mark.parametrize("name", ["sheet.csv", "unnamed"])
def test_every_row_with_text_is_a_prompt_or_is_reported_or_the_file_is_refused(read, name):
    outcomes = Counter()

    @settings(max_examples=1500, suppress_health_check=list(HealthCheck))
    @given(
        st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(CELLS, max_size=n), max_size=7)),
        st.sampled_from(",;|\t"),
        st.sampled_from([(), (), ("1",), ("2",), ("prompt",)]),
        st.sampled_from([None, None, True, False]),
    )
    def check(rows, separator, columns, header):
        text = table(rows, separator)
        try:
            content = read(text, name, *columns, header=header)
        except LocalspecError:
            outcomes["refused"] += 1
            return
        has_header = 'column "' in content.format
        outcomes["with a header" if has_header else "without"] += 1
        if content.format.startswith(("lines", "text")):  # Nothing is left out but the rules.
            lines = (line for line in text.split("\n") if line != "---")
            assert " ".join(prompts(content)).split() == " ".join(lines).split()
            return
        with_text = [row for row in rows if "".join(row).strip()]
        reported = len(content.cases) + content.skipped.total() + has_header
        # A row of bare separators is text too, if the table is read as one column.
        assert len(with_text) <= reported <= len([*filter(str.strip, text.split("\n"))])
        whole = {it.strip() for it in (*chain(*rows), *text.split("\n"))}
        if not columns:  # None is cut short.
            assert {prompt.split("\n\n")[0] for prompt in prompts(content)} <= whole

    check()
    assert min(outcomes[each] for each in ("refused", "with a header", "without")) > 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"id,prompt\n1,{ONE}\n2,{TWO}\n", "line 3: this row has more than the table's 2 cells"),
        (f'id,prompt\n1,"{ONE}\n2,Next\n', "line 2: a quoted cell does not end"),
        ('prompt\tn\n"Two\nlines"\t1\n"Open\t2\n', "line 4: a quoted cell does not end"),
        ("id,category\n1,code\n2,prose\n", "not clear which column"),
        ("id,prompt\n", "holds no prompts"),
        ("prompt\nCafé?".encode("cp1252"), "line 2: this is not UTF-8"),
        (archive({"xl/workbook.xml": ""}), "is a workbook. Save its sheet as CSV"),
        (archive({"a.txt": ""})[:40], "damaged"),
    ],
)
def test_what_cannot_be_read_is_explained(read, text, message):
    with pytest.raises(LocalspecError, match=message):
        read(text)


def test_a_misspelt_column_is_not_passed_over(read):
    with pytest.raises(LocalspecError, match=r'No file has the column "promt". .*"id", "prompt"'):
        read(f"id,prompt\n1,{ONE}\n", "sheet.csv", "promt")
