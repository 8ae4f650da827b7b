import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.errors import InputError, ManifestError
from modelkiln.manifest import load_folder, load_manifest, names, syntax
from support import CPU, DATA, DELIVERY, ROOT, kiln, kiln_json, task, write_manifest

CLEAN = """{
  "tasks": [
    {
      "model_id": "tiny",
      "model": "HF://org/name",
      "conv_template": "chatml",
      "quantization": ["q4f16_ft"],
      "overrides": {"q4f16_ft": {"context_window_size": 2048}}
    }
  ]
}"""


def read(tmp_path, content):
    path = tmp_path / "models.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_manifest(path)


def errors(tmp_path, content):
    with pytest.raises(ManifestError) as caught:
        read(tmp_path, content if isinstance(content, str | bytes) else json.dumps(content))
    return [
        line.removeprefix(f"{tmp_path / 'models.json'}") for line in str(caught.value).splitlines()
    ]


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        ("// café\n" + CLEAN).encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        ("# one\n" + CLEAN).replace("\n", "\r"),
        '// "one"\n# two\n/* three\n} */'
        + CLEAN.replace('"chatml",', '"chatml", // four')
        + "\n# five",
        CLEAN.replace('ft"]', 'ft",]').replace("2048}}", "2048,},},").replace("  ]", "  ,],"),
        CLEAN.replace('"tiny"', '" tiny\u00a0"').replace('"chatml"', '"\\tchatml "'),
        f"```json\n{CLEAN}\n```",
        CLEAN.replace("HF://", "hf://"),
        CLEAN.replace("HF://org/name", "https://huggingface.co/org/name/tree/main"),
        CLEAN.replace("HF://org/name", "huggingface.co/org/name/?library=transformers#usage"),
        CLEAN.replace("HF://org/name", "https://huggingface.co/org/name/blob/main/config.json"),
        CLEAN.replace("q4f16_ft", "Q4F16_FT"),
        CLEAN.replace('["q4f16_ft"]', '"q4f16_ft"'),
        CLEAN.replace("2048", '"2048"'),
        CLEAN.replace(
            '"model":', '"revision": null, "targets": null, "gen_config_only": null, "model":'
        ),
    ],
    ids=range(19),
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


def test_text_for_the_model_keeps_its_outer_white_space(tmp_path):
    said = "\n  Be brief. \n\n"
    wanted = task(system_message=said, prompts=[{"prompt": said}])
    (build,) = load_manifest(write_manifest(tmp_path, wanted)).builds
    assert (build.system_message, build.prompts[0].prompt) == (said, said)


def test_every_error_is_listed_with_its_position_and_the_nearest_word(tmp_path):
    broken = """{"tasks": [
  {"model_id": "a", "model": "HF://o/a", "conv_template": "chatmll", "quantization": "q4f16ft"},
  {"model_id": "b", "modle": "HF://o/b", "conv_template": "LM", "quantization": "q0f16"},
  {"model_id": "c", "model_id": "c", "model": "HF://o/c", "conv_template": "LM", "quantized": true},
  {"model_id": "c", "model": "HF://o/d", "conv_template": "LM", "quantization": "q4f16_1"}
], "default_overrides": {"q0f16": {"context_size": 1}}}"""
    found = errors(tmp_path, broken)
    assert found == [
        ":2:42: tasks[0].conv_template: unknown template 'chatmll'. Did you mean 'chatml'?",
        ":2:70: tasks[0].quantization[0]: unknown quantization 'q4f16ft'. Did you mean 'q4f16_ft'?",
        ":3:3: tasks[1].model: this key is required. Add it.",
        ":3:21: tasks[1].modle: unknown key. Did you mean 'model'?",
        ":4:21: tasks[2].model_id: this key is repeated. Keep one.",
        ":5:3: tasks[3]: the name c-q4f16_1-MLC is also made by tasks[2]. Give each build its own "
        "model_id or destination.",
        ":6:36: default_overrides.q0f16.context_size: unknown key. Did you mean "
        "'context_window_size'?",
    ]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"prompts": [{"prompt": "a", "promt": "b"}]}, "Did you mean 'prompt'?"),
        ({"prompts": [{"prompt": "a", "max_token": 1}]}, "Did you mean 'max_tokens'?"),
        (
            {"prompts": [{"prompt": "a", "model": "b"}]},
            "Choose from prompt, must_contain, must_not_contain, max_tokens.",
        ),
        ({"quality": {"maxkl": 1}}, "Did you mean 'max_kl'?"),
        ({"targets": {"target": CPU, "compile": "tvm"}}, "Did you mean 'compiler'?"),
        ({"overrides": {"q4f16_1": {"prefill_chunk": 1}}}, "Did you mean 'prefill_chunk_size'?"),
    ],
)
def test_an_unknown_key_is_offered_only_those_of_its_own_level(tmp_path, change, advice):
    (only,) = errors(tmp_path, {"tasks": [task(**change)]})
    assert only.endswith(f"unknown key. {advice}")


@pytest.mark.parametrize("word", ["q4f16_awq", "q4bf16", "q4f16_3", "q0bf", "e4m3", "fp8"])
def test_an_unknown_quantization_is_offered_only_formats_that_need_no_mlc_llm(tmp_path, word):
    (only,) = errors(tmp_path, {"tasks": [task(quantization=word)]})
    offered = set(re.findall(r"\w+", only.partition(f"{word!r}.")[2])) & set(names.QUANTIZATIONS)
    assert offered
    assert offered <= set(names.OWN_QUANTIZATIONS)


def test_an_override_outside_a_quantization_is_told_where_it_belongs(tmp_path):
    broken = """{"tasks": [
  {"model_id": "a", "model": "HF://o/a", "overrides": {"prefill_chunk_size": 512}},
  {"model_id": "b", "model": "HF://o/b", "context_window_size": 512},
  {"model_id": "c", "model": "HF://o/c", "overrides": {"q0f16": {"prefill_chunk_size": 0}}}
], "default_quantization": ["q0f16"], "default_overrides": {"prefill_chunk_size": 512}}"""
    advice = 'put it under its quantization, as in "%s": {"q4f16_1": {"%s": N}}.'
    assert [line.split(": ", 2)[1:] for line in errors(tmp_path, broken)] == [
        ["tasks[0].overrides.prefill_chunk_size", advice % ("overrides", "prefill_chunk_size")],
        ["tasks[1].context_window_size", advice % ("overrides", "context_window_size")],
        ["tasks[2].overrides.q0f16.prefill_chunk_size", "should be greater than 0, not 0."],
        [
            "default_overrides.prefill_chunk_size",
            advice % ("default_overrides", "prefill_chunk_size"),
        ],
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(
            ({"model_id": name}, "not a plain name")
            for name in ("../x", "a/b", "{{ ds }}", "a b", ".a", "", "a..b")
        ),
        ({"model": "gs://bucket/a"}, "is not a model"),
        ({"model": "HF://a/b/c"}, "does not name a model"),
        ({"destination": "{username}/../{model_id}"}, "does not give a plain name"),
        ({"destination": "{model_id.__class__}"}, "does not give a plain name"),
        ({"destination": "plan"}, "taken by a task"),
        ({"quantization": []}, "has no quantization"),
        ({"quantized": True}, "not both"),
        ({"max_input_length": 1024}, r"must be less than max_total_length \(1024\)"),
        ({"max_total_length": 512}, r"max_input_length \(512\) must be less"),
        ({"max_total_length": True}, "must be a number"),
        ({"overrides": {"q0f16": {}}}, "which it does not build"),
        ({"overrides": {"q4f16_1": {"context_window_size": 0}}}, "must be positive"),
        (
            {"max_total_length": 600, "overrides": {"q4f16_1": {"context_window_size": 9}}},
            "its lengths to 600",
        ),
        ({"targets": ["jetson"]}, "unknown target"),
        ({"targets": [{"target": CPU, "compiler": "gcc"}]}, "'tvm' or 'mlc'"),
        ({"revision": "v1"}, "only to a model on the Hub"),
        ({"gpu_memory": 8}, "needs a unit"),
        ({"quantization": "q0f16", "calibrate": True}, "calibrate applies only"),
    ],
)
def test_a_bad_task_is_refused(tmp_path, change, cause):
    with pytest.raises(ManifestError, match=cause):
        load_manifest(write_manifest(tmp_path, task(**change)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"device": "android", "model_list": []}, "an mlc-package-config.json"),
        ({"default_device": [], "tasks": []}, "a lib_delivery file"),
        ([], "a manifest is an object"),
        ("", "found the end of the file"),
        ('{"tasks": [] "schedule": null}', ":1:14: expected ',' or '}'"),
        ("{'tasks': []}", "straight double quotes"),
        ('{"tasks": []} {}', "expected the end of the file"),
        (b" " * 10_000_001, "over 10 MB"),
        ("[" * 100_000, "more than 50 levels"),
        ({"tasks": [{}] * 5001}, "more than 5,000 builds"),
        (
            {
                "tasks": [task(model_id=f"m{n}") for n in range(2501)],
                "default_quantization": "q0f16",
            },
            "more than 5,000",
        ),
        ({"tasks": [], "schedule": "nightly"}, "is not a schedule"),
        ({"tasks": [], "schedule": "0 25 * * *"}, "names no time that comes"),
        ({"tasks": [], "schedule": "0 0 31 2 *"}, "names no time that comes"),
        ({"tasks": [], "schedule": "*/0 * * * *"}, "names no time that comes"),
        ({"tasks": [], "schedule": "every day at 3 am"}, "names no time that comes"),
        ({"tasks": [], "name": "../x"}, "is not a plain name"),
        (b'{"tasks": []}\n// caf\xe9', ":2:7: the byte 0xE9 is not valid UTF-8. Save it"),
    ],
    ids=range(18),
)
def test_what_is_no_manifest_is_named_for_what_it_is(tmp_path, content, cause):
    (only,) = errors(tmp_path, content)
    assert cause in only


def test_two_manifests_of_one_name_in_a_folder_are_both_refused(tmp_path):
    write_manifest(tmp_path, task(), name="other")
    original = write_manifest(tmp_path, task())
    (tmp_path / "copy.json").write_text('{"name": "models", "tasks": []}')
    sound, (error,) = load_folder(tmp_path)
    assert [manifest.dag_id for manifest in sound] == ["modelkiln_other"]
    assert f"copy.json and {original} are both called models" in str(error)


@pytest.mark.parametrize("schedule", ["0 3 * * MON-fri", "0 0 29 2 *", "0 0 L * *", "5 4 * * 1#2"])
def test_a_schedule_that_airflow_takes_is_kept(tmp_path, schedule):
    assert load_manifest(write_manifest(tmp_path, schedule=schedule)).schedule == schedule


def test_defaults_apply_as_in_mlc_llm(tmp_path):
    (tmp_path / "sub/folder").mkdir(parents=True)
    path = write_manifest(
        tmp_path,
        task(
            "sub/folder",
            "a",
            quantization=["q0f16", "q4f16_1"],
            overrides={"q4f16_1": {"prefill_chunk_size": 64}},
        ),
        task(
            "https://huggingface.co/o/b/tree/v2",
            "b",
            quantization=[],
            destination="{model_id}.{quantization}",
            targets="AARCH64-cpu",
        ),
        default_quantization=["q4f16_1"],
        default_overrides={"q4f16_1": {"context_window_size": 256}},
        default_destination="{username}/mlc-{model_id}-{quantization}",
        default_targets=["x86_64-cpu"],
    )
    found = [
        (b["name"], b["model"], b["revision"], b["overrides"], b["targets"])
        for b in kiln_json("check", path)
    ]
    assert found == [
        ("mlc-a-q0f16", str(tmp_path / "sub/folder"), None, {}, ["x86_64-cpu"]),
        (
            "mlc-a-q4f16_1",
            str(tmp_path / "sub/folder"),
            None,
            {"prefill_chunk_size": 64},
            ["x86_64-cpu"],
        ),
        ("b.q4f16_1", "HF://o/b", "v2", {"context_window_size": 256}, ["aarch64-cpu"]),
    ]


def test_the_shipped_manifests():
    delivery = load_manifest(DELIVERY)
    assert (len(delivery.builds), delivery.schedule) == (13, "@daily")
    assert {build.compat_hash for build in delivery.builds} == {None}
    profiles = load_manifest(ROOT / "include/manifests/open-assistant.json")
    assert profiles.schedule is None
    assert {b.model_id: b.compat_hash for b in profiles.builds} == json.loads(
        (DATA / "compat_hashes.json").read_text()
    )
    assert profiles.builds[0].overrides.given() == {
        "context_window_size": 256,
        "prefill_chunk_size": 128,
    }
    with pytest.raises(InputError, match="Did you mean 'distilgpt2'"):
        profiles.select(["distilgpt"])


def test_the_command_exits_with_2_and_keeps_stdout_for_data(tmp_path):
    done = kiln("check", tmp_path / "absent.json", "--json", expect=2)
    assert (done.stdout, "No such file" in done.stderr) == ("", True)
    assert "KILN_TARGETS" in kiln("check", DELIVERY, expect=2, KILN_TARGETS="gpu").stderr


WORDS = st.text(st.characters(exclude_categories=["Cs"]), max_size=8).map(str.strip)
ATOMS = (
    st.none()
    | st.booleans()
    | st.integers(-(10**12), 10**12)
    | st.floats(allow_nan=False, allow_infinity=False)
    | WORDS
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
GAPS = st.sampled_from(["", " ", "\r\n", "// x\n", '# "y"\n', "/* ] */"])


@given(VALUES, GAPS, GAPS, st.booleans())
def test_any_json_is_read_whatever_lies_between_its_tokens(value, before, after, escaped):
    written = json.dumps(
        value, separators=(f"{before},{after}", f"{after}:{before}"), ensure_ascii=escaped
    )
    assert syntax.parse(before + written + after).value == value


@given(
    st.sampled_from([*task(), "overrides", "targets", "quality", "gpu_memory", "destination"]),
    VALUES,
    st.integers(0, 200),
    st.binary(max_size=2),
)
def test_a_damaged_manifest_gives_a_result_or_our_own_error(tmp_path_factory, key, value, at, junk):
    written = json.dumps({"tasks": [task() | {key: value}]}).encode()
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    for content in (written, written[:at] + junk + written[at + 1 :]):
        path.write_bytes(content)
        try:
            outcome = [build.name for build in load_manifest(path).builds]
        except ManifestError as error:
            outcome = str(error)
        assert (
            str(path) in outcome
            if isinstance(outcome, str)
            else not any("/" in name for name in outcome)
        )
