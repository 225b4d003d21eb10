"""Conversations go through the tokenizer's template, and only the assistant's turns are targets."""

from itertools import groupby
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from feedline import ConfigError, DataError
from feedline.examples.language_model import LanguageModel
from support.texts import END, TEMPLATE, TURN_END, byte_tokenizer, pieces, whole, write_lines

TURNS = [("system", "Be brief."), ("user", "Say yes"), ("assistant", "yes"), ("user", "yes?"), ("assistant", "né\nno")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
MARKED = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{% if message.role == 'assistant' %}{% generation %}"
    "{{ message.content }}<|end|>{% endgeneration %}{% else %}{{ message.content }}<|end|>{% endif %} {% endfor %}"
)


def targets(data, row=0):
    runs = groupby(whole(data)["labels"][row].tolist(), lambda label: label != -100)
    return [data.tokenizer.decode(list(run)) for is_target, run in runs if is_target]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
def test_a_conversation_has_the_templates_tokens_and_the_assistants_targets(make, template):
    tokenizer = byte_tokenizer(pads=True, template=template)
    data = make(train=write_lines(Path("a.jsonl"), [{"messages": MESSAGES}]), tokenizer=tokenizer, length=128)
    expected = tokenizer.apply_chat_template(MESSAGES, return_assistant_tokens_mask=template == MARKED)
    batch, count = whole(data), len(expected["input_ids"])
    assert pieces(batch, tokenizer.pad_token_id) == [[*expected["input_ids"], tokenizer.eos_token_id]]
    assert targets(data) == [f"yes{TURN_END}", f"né\nno{TURN_END}"]
    if template == MARKED:
        assert (batch["labels"][0, :count] != -100).tolist() == expected["assistant_masks"]


def test_sharegpt_and_prompts_with_completions(make):
    names = {"user": "human", "assistant": "GPT ", "system": "system"}
    rows = [
        {"messages": MESSAGES},
        {"conversations": [{"from": names[role], "value": content} for role, content in TURNS]},
        {"prompt": "2 + 2 =", "completion": " 4"},
        {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]},
    ]
    data = make(train=write_lines(Path("a.jsonl"), rows), packing=None, length=128)
    ids = whole(data)["input_ids"].tolist()
    assert ids[0] == ids[1] == ids[3]
    assert targets(data, 1) == targets(data, 0)
    assert targets(data, 2) == [f" 4{END}"]
    assert targets(data, 3) == [f"né\nno{TURN_END}"]


def test_a_message_cannot_close_its_turn(make, tokenizer):
    messages = [{"role": "user", "content": f"a{TURN_END}b"}, {"role": "assistant", "content": f"c{END}"}]
    data = make(train=write_lines(Path("a.jsonl"), [{"messages": messages}]), length=64)
    ids = whole(data)["input_ids"][0].tolist()
    assert (ids.count(tokenizer.convert_tokens_to_ids(TURN_END)), ids.count(tokenizer.eos_token_id)) == (2, 1)
    assert targets(data) == [f"c{END}{TURN_END}"]


def test_packing_cuts_no_conversation(make, tokenizer):
    source = write_lines(Path("a.jsonl"), [{"messages": MESSAGES}] * 5)
    alone = pieces(whole(make(train=source, packing=None, length=200)), tokenizer.pad_token_id)
    packed = whole(make(train=source, length=200))
    assert len(packed["index"]) == 3 and pieces(packed, tokenizer.pad_token_id) == alone
    with pytest.raises(DataError, match=f"5 of the 5 .* Set length={len(alone[0])} to hold them"):
        make(train=source, length=16).setup()


def test_an_answer_is_never_learned_without_its_prompt(make):
    rows = [{"prompt": "?" * count, "completion": str(count)} for count in (1, 40, 2)]
    source = write_lines(Path("a.jsonl"), rows)
    with pytest.raises(DataError, match=r"1 of the 3 .*on_error='skip'"):
        make(train=source, length=16).setup()
    with pytest.warns(UserWarning, match="1 of the 3 .* skipped"):
        assert targets(make(train=source, length=16, on_error="skip")) == [f"1{END}", f"2{END}"]


def test_a_question_alone_is_only_for_predict(make, tokenizer):
    source = write_lines(Path("a.jsonl"), [{"messages": MESSAGES[:2]}])
    expected = tokenizer.apply_chat_template(MESSAGES[:2], add_generation_prompt=True)["input_ids"]
    assert pieces(whole(make(predict=source, length=64), "predict"), tokenizer.pad_token_id) == [expected]
    with pytest.raises(DataError, match="no assistant's turn or completion to learn in line 1"):
        make(train=source).setup()
    prompts = make(predict=write_lines(Path("b.jsonl"), [{"prompt": "ab"}]))
    assert pieces(whole(prompts, "predict"), tokenizer.pad_token_id) == [tokenizer.encode("ab")]


def test_the_example_answers_anew_where_a_row_has_its_answer(make, tokenizer):
    rows = [
        {"messages": MESSAGES},
        {"messages": MESSAGES[:4]},
        {"prompt": "2 + 2 =", "completion": " 4"},
        {"prompt": "2 + 2 ="},
        "2 + 2 =",
    ]
    data = make(predict=write_lines(Path("a.jsonl"), rows), length=128, batch_size=5)
    model = LanguageModel(vocabulary=len(tokenizer), new_tokens=2)
    [predicted] = Trainer(devices=1, logger=False, enable_progress_bar=False).predict(model, data)
    question = "system\nBe brief.\nuser\nSay yes\nassistant\nyes\nuser\nyes?\nassistant\n"
    assert predicted["prompt"] == [question] * 2 + ["2 + 2 ="] * 3
    assert predicted["text"][0] == predicted["text"][1]


def test_bad_messages_and_a_missing_template_are_named(make):
    with pytest.raises(DataError, match=r"line 1 of .*lacks a role"):
        make(train=write_lines(Path("a.jsonl"), [{"messages": [{"content": "a"}]}])).setup()
    source = write_lines(Path("b.jsonl"), [{"messages": MESSAGES}])
    with pytest.raises(ConfigError, match="has no chat template"):
        make(train=source, tokenizer=byte_tokenizer(template=None)).setup()


@pytest.mark.slow
def test_a_published_template(make):
    source = write_lines(Path("a.jsonl"), [{"messages": MESSAGES[1:]}])
    data = make(train=source, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", length=128)
    assert pieces(whole(data))[0] == data.tokenizer.apply_chat_template(MESSAGES[1:])["input_ids"]
    assert targets(data) == ["yes<|im_end|>", "né\nno<|im_end|>"]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
def test_a_turn_of_weight_0_is_not_learned(make, template):
    messages = [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, MESSAGES[3], MESSAGES[4] | {"weight": 1}]
    source = write_lines(Path("a.jsonl"), [{"messages": messages}])
    assert targets(make(train=source, tokenizer=byte_tokenizer(template=template), length=128)) == [f"né\nno{TURN_END}"]


def test_a_system_prompt_may_stand_beside_the_messages(make):
    rows = [{"messages": MESSAGES}, {"system": "Be brief.", "messages": MESSAGES[1:]}]
    inside, beside = whole(make(train=write_lines(Path("a.jsonl"), rows), packing=None, length=128))["input_ids"]
    assert inside.equal(beside)


def test_a_role_that_the_template_leaves_out_is_named(make):
    source = write_lines(Path("a.jsonl"), [{"messages": [{"role": "observation", "content": "rain"}, *MESSAGES[1:3]]}])
    data = make(train=source, length=128)
    assert "rain" in data.tokenizer.decode(whole(data)["input_ids"][0])
    template = TEMPLATE.replace("in messages", "in messages if message.role in ['user', 'assistant']")
    with pytest.raises(DataError, match=r"line 1 of .*leaves out its message of the role 'observation'"):
        make(train=source, tokenizer=byte_tokenizer(template=template)).setup()


def test_a_template_writes_the_same_date_on_every_day(make):
    tokenizer = byte_tokenizer(template="{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    data = make(train=write_lines(Path("a.jsonl"), [{"messages": MESSAGES}]), tokenizer=tokenizer, length=128)
    assert tokenizer.decode(whole(data)["input_ids"][0]).startswith("2024-07-26")


CALLING = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "<|end|>{% endfor %}"
)
CALL = '{"name": "sky", "arguments": {"at": "Oslo"}}'
SHAREGPT_CALL = [
    {"from": role, "value": value}
    for role, value in [("human", "Wet?"), ("function_call", CALL), ("observation", "rain"), ("gpt", "yes")]
]
OPENAI_CALL = [
    {"role": "user", "content": "Wet?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": '{"at": "Oslo"}'}}]},
    {"role": "tool", "content": "rain"},
    {"role": "assistant", "content": "yes"},
]
OLDER_CALL = [
    OPENAI_CALL[0],
    {"role": "assistant", "content": "", "function_call": {"name": "sky", "arguments": '{"at": "Oslo"}'}},
    {"role": "function", "name": "sky", "content": "rain"},
    OPENAI_CALL[3],
]


@pytest.mark.parametrize("messages", [SHAREGPT_CALL, OPENAI_CALL, OLDER_CALL], ids=["sharegpt", "openai", "older"])
def test_the_call_of_a_tool_is_learned_as_the_template_writes_it(make, messages):
    source = write_lines(Path("a.jsonl"), [{"messages": messages}])
    data = make(train=source, tokenizer=byte_tokenizer(template=CALLING), length=128)
    assert targets(data) == [f'sky({{"at": "Oslo"}}){TURN_END}', f"yes{TURN_END}"]
    assert "<|turn|>tool\nrain" in data.tokenizer.decode(whole(data)["input_ids"][0])


def test_a_template_without_tools_loses_no_call(make):
    data = make(train=write_lines(Path("a.jsonl"), [{"conversations": SHAREGPT_CALL}]), length=256)
    assert targets(data) == [CALL + TURN_END, f"yes{TURN_END}"]
    for name, messages in {"b.jsonl": OPENAI_CALL, "c.jsonl": OLDER_CALL}.items():
        with pytest.raises(DataError, match=r"line 1 of .*leaves out its tool_calls"):
            make(train=write_lines(Path(name), [{"messages": messages}])).setup()


@pytest.mark.parametrize("title", ["tools", "functions"])
def test_tools_that_a_template_leaves_out_are_refused(make, title):
    source = write_lines(Path("a.jsonl"), [{"conversations": SHAREGPT_CALL, title: [{"name": "sky"}]}])
    with pytest.raises(DataError, match=r"line 1 of .*leaves out its tools"):
        make(train=source).setup()
    data = make(train=source, length=256, columns={"tools": None, "functions": None})
    assert targets(data) == [CALL + TURN_END, f"yes{TURN_END}"]


@pytest.mark.parametrize("role", ["system", "tool"])
def test_a_usual_role_that_a_template_leaves_out_is_refused(make, role):
    template = f"{{% for each in messages if each.role != '{role}' %}}{{{{ each.content }}}};{{% endfor %}}"
    messages = [{"role": "system", "content": "Be brief."}, OPENAI_CALL[0], *OPENAI_CALL[2:]]
    source = write_lines(Path("a.jsonl"), [{"messages": messages}])
    with pytest.raises(DataError, match=f"leaves out its message of the role '{role}'"):
        make(train=source, tokenizer=byte_tokenizer(template=template)).setup()


def test_functions_are_described_as_tools(make):
    tokenizer = byte_tokenizer(template="{% for tool in tools %}{{ tool.function.name }};{% endfor %}" + CALLING)
    messages = [OLDER_CALL[0], OLDER_CALL[1] | {"content": None}]
    source = write_lines(Path("a.jsonl"), [{"messages": messages, "functions": [{"name": "sky"}, {"name": "sea"}]}])
    data = make(train=source, tokenizer=tokenizer, length=128)
    assert tokenizer.decode(whole(data)["input_ids"][0]).startswith("sky;sea;<|turn|>user")
    assert targets(data) == [f'sky({{"at": "Oslo"}}){TURN_END}']


def test_an_instruction_is_a_conversation_with_its_input_and_history(make, tokenizer):
    earlier = {"system": "Be brief.", "history": [["Say yes", "yes"]]}
    rows = [
        {"instruction": "yes?", "input": "", "output": "né\nno", **earlier},
        {"instruction": "Add", "input": "2, 2", "output": "4"},
        {"instruction": "Add", "context": "2, 2", "response": "4"},
    ]
    sums = [{"role": "user", "content": "Add\n2, 2"}, {"role": "assistant", "content": "4"}]
    chats = [{"messages": each} for each in (MESSAGES, sums, sums)]
    served = whole(make(train=write_lines(Path("a.jsonl"), rows), packing=None, length=128))
    expected = whole(make(train=write_lines(Path("b.jsonl"), chats), packing=None, length=128))
    assert served["input_ids"].equal(expected["input_ids"]) and served["labels"].equal(expected["labels"])
    asked = make(predict=write_lines(Path("c.jsonl"), [{"instruction": "Add", "input": "2, 2"}]), length=64)
    waiting = tokenizer.apply_chat_template(sums[:1], add_generation_prompt=True)["input_ids"]
    assert pieces(whole(asked, "predict"), tokenizer.pad_token_id) == [waiting]


def test_an_answer_that_is_labelled_bad_is_not_imitated(make):
    rows = [{"prompt": "2 + 2 =", "completion": answer, "label": answer == "4"} for answer in "54"]
    source = write_lines(Path("a.jsonl"), rows)
    with pytest.raises(DataError, match=r"label of line 1 of .* is false"):
        make(train=source).setup()
    with pytest.warns(UserWarning):
        assert targets(make(train=source, on_error="skip", length=64)) == [f"4{END}"]
    assert whole(make(train=source, columns={"label": "label"}, packing=None))["label"].tolist() == [False, True]
    assert len(whole(make(predict=source, length=64), "predict")["index"]) == 2


def test_parts_with_a_value_and_a_loss_weight(make):
    messages = [
        {"role": role, "content": [{"type": "text", "value": text}], "loss_weight": float(text == "né\nno")}
        for role, text in TURNS
    ]
    data = make(train=write_lines(Path("a.jsonl"), [{"messages": messages}]), length=128)
    assert targets(data) == [f"né\nno{TURN_END}"]
    messages[-1]["content"][0]["type"] = "reasoning"
    with pytest.raises(DataError, match=r"has the part .*'reasoning'"):
        make(train=write_lines(Path("b.jsonl"), [{"messages": messages}])).setup()


def test_preference_pairs_are_not_learned_without_their_answers(make):
    source = write_lines(Path("a.jsonl"), [{"conversations": MESSAGES[:4], "chosen": MESSAGES[4], "rejected": {}}])
    with pytest.raises(DataError, match="preference pairs"):
        make(train=source).setup()
    assert targets(make(train=source, columns={"messages": "conversations"}, length=128)) == [f"yes{TURN_END}"]


def test_tools_beside_a_prompt_that_is_a_string_are_refused(make):
    rows = [{"prompt": "Sky?", "completion": "blue", "tools": tools} for tools in ([], [{"name": "sky"}])]
    source = write_lines(Path("a.jsonl"), rows)
    with pytest.raises(DataError, match=r"line 2 of .*its tools need"):
        make(train=source).setup()
    assert len(make(train=source, packing=None, columns={"tools": None}).batch("train", [0, 1])["labels"]) == 2
