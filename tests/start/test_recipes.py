import json
from pathlib import Path

import pytest
import yaml

from support import hosts
from support.commands import harmony
from support.harmony import RECOVERABLE_CALL, TOOLS
from trtllm_harmony_fix.launch.invocation import read_invocation
from trtllm_harmony_fix.launch.recipes import bundled_names, load_recipe

AGENTS, DRAFT = "gpt-oss-120b-eagle3-agents", "nvidia/gpt-oss-120b-Eagle3-long-context"
HEAD = "format: trtllm-harmony-recipe\nversion: 1\nmodel: m\n"


def invoked(*arguments, recipe=AGENTS, **environment):
    return read_invocation(list(map(str, arguments)), {"TRTLLM_HARMONY_RECIPE": str(recipe), **environment})


def with_yaml(tmp_path, text, *arguments):
    (tmp_path / "mine.yml").write_text(text)
    return invoked("--config", tmp_path / "mine.yml", *arguments)


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize("name", [name for name in bundled_names() if load_recipe(name).nodes == 1])
@pytest.mark.slow
def test_each_single_machine_recipe_starts_and_serves(host, name, cached):
    cached(DRAFT)
    with hosts.serve(host, "--harmony-recipe", name, speculation=False) as server:
        assert server.chat(marker := server.script(first=RECOVERABLE_CALL), tools=TOOLS).finish == "tool_calls"
        assert hosts.status(server)["guard"]["speculation"] == ("eagle3" in name)
        effort = "low" if name == "gpt-oss-120b-eagle3" else "medium"
        assert f"Reasoning: {effort}" in server.engine_requests(marker)[0]["prompt"]


@pytest.mark.parametrize("host", [hosts.REAL])
@pytest.mark.parametrize("name", [AGENTS, "gpt-oss-120b"])
def test_stock_takes_a_recipes_options_as_they_are(host, name, cached):
    cached(DRAFT)
    with hosts.serve(
        host, "--extra_llm_api_options", str(load_recipe(name).options.path), command=hosts.STOCK
    ) as server:
        assert server.chat("Hi").content == "Done."


@pytest.mark.slow
def test_the_variable_works_with_the_stock_command_too():
    env = {"TRTLLM_HARMONY": "1", "TRTLLM_HARMONY_RECIPE": AGENTS}
    with hosts.serve("B", command=hosts.STOCK, env=env, speculation=False) as server:
        assert server.chat("word " * 9000).content == "Done." and hosts.status(server)["guard"]["speculation"]


def test_the_users_model_and_flags_win():
    assert invoked().arguments[:2] == ["serve", "openai/gpt-oss-120b"]
    mine = invoked(
        "serve", "--trust_remote_code", "/mine", "--max_batch_size=9", "--kv_cache_free_gpu_memory_fraction", "0.3"
    )
    assert mine.line.model == "/mine" and "openai/gpt-oss-120b" not in mine.arguments
    assert mine.engine_settings["max_batch_size"] == 9 and "--max_batch_size" not in mine.arguments
    assert mine.options["kv_cache_config"] == {"free_gpu_memory_fraction": 0.3, "enable_block_reuse": True}
    assert invoked("--tensor_parallel_size", "4", recipe="gpt-oss-120b-two-sparks").arguments.count("--tp_size") == 0


@pytest.mark.parametrize(
    ("flags", "mine", "graphs"),
    [
        ([], "{}", {"max_batch_size": 4}),
        (["--max_batch_size", "16"], "{}", {"max_batch_size": 16}),
        ([], "max_batch_size: 2", {"max_batch_size": 2}),
        (
            ["--max_batch_size=16"],
            "cuda_graph_config: {enable_padding: true}",
            {"max_batch_size": 16, "enable_padding": True},
        ),
        (["--max_batch_size=16"], "cuda_graph_config: {max_batch_size: 8}", {"max_batch_size": 8}),
        ([], "cuda_graph_config: {batch_sizes: [1, 3]}", {"batch_sizes": [1, 3]}),
        (["--max_batch_size=16"], "cuda_graph_config: null", None),
    ],
)
def test_the_recipes_cuda_graphs_follow_the_users_batch_size(tmp_path, flags, mine, graphs):
    assert with_yaml(tmp_path, mine, *flags).options["cuda_graph_config"] == graphs


def test_a_variable_wins_over_the_recipe():
    assert invoked().settings.reasoning_effort == "medium"
    assert invoked(TRTLLM_HARMONY_REASONING_EFFORT="high").settings.reasoning_effort == "high"


@pytest.mark.parametrize(
    ("mine", "expected"),
    [
        ("{max_draft_len: 2}", {"decoding_type": "Eagle", "max_draft_len": 2, "speculative_model_dir": DRAFT}),
        ("{speculative_model: /d}", {"decoding_type": "Eagle", "max_draft_len": 3, "speculative_model": "/d"}),
        ("{decoding_type: NGram}", {"decoding_type": "NGram"}),
        ("null", None),
    ],
)
def test_the_users_yaml_wins_key_by_key(tmp_path, mine, expected):
    merged = with_yaml(tmp_path, f"speculative_config: {mine}\nmax_seq_len: 5\n")
    assert merged.options.get("speculative_config") == expected and merged.options["enable_chunked_prefill"]
    assert "--max_seq_len" not in merged.arguments and merged.upstream_arguments().count("--extra_llm_api_options") == 1


def test_a_recipe_is_fitted_to_the_release_and_to_the_cache(tmp_path, cached):
    (tmp_path / "mine.yml").write_text(HEAD + "options: o.yml\n")
    (tmp_path / "o.yml").write_text(
        f"speculative_config: {{speculative_model_dir: {DRAFT}, allow_advanced_sampling: true}}"
    )
    snapshot = cached(DRAFT)
    _, _, file, *_ = invoked(recipe=tmp_path / "mine.yml").upstream_arguments({"speculative_config.speculative_model"})
    assert yaml.safe_load(Path(file).read_text()) == {"speculative_config": {"speculative_model": str(snapshot)}}


def test_a_stored_recipe_opens():
    stored = load_recipe(str(hosts.TESTS / "stored" / "recipe-v1"))
    assert (stored.model, stored.draft, stored.flags["max_batch_size"]) == ("openai/gpt-oss-120b", DRAFT, 4)


def test_a_recipe_as_people_type_it(tmp_path):
    (tmp_path / "r.yml").write_text(HEAD.replace("1", '"1"') + "nodes: '2'\nsummary:\nflags:\n  # port: 1\n")
    typed = load_recipe(str(tmp_path / "r.yml"))
    assert (typed.nodes, typed.summary, typed.flags) == (2, "", {})


@pytest.mark.parametrize("name", [*bundled_names(), hosts.TESTS / "stored" / "recipe-v1"])
def test_what_show_prints_is_the_same_recipe_in_one_file(tmp_path, name):
    (saved := tmp_path / "mine.yml").write_text(shown := harmony("recipe", "show", name).stdout)
    original, copy = invoked(recipe=name), invoked(recipe=saved)
    assert (copy.arguments, copy.options) == (original.arguments, original.options) and "  # " in shown
    assert load_recipe(str(saved)).settings == load_recipe(str(name)).settings
    assert harmony("recipe", "show", saved).stdout == shown
    assert f"-v {saved}:/recipe/mine.yml:ro" in harmony("recipe", "export", saved, "--as", "docker").stdout


@pytest.mark.parametrize("options", ["---\nmax_seq_len: 5\n...\n", "\ufeff{max_seq_len: 5}\r\n"])
def test_show_copes_with_any_layout_of_the_options(tmp_path, options):
    (tmp_path / "recipe.yml").write_text(HEAD + "options: o.yml")
    (tmp_path / "o.yml").write_text(options)
    (tmp_path / "saved.yml").write_text(harmony("recipe", "show", tmp_path).stdout)
    assert load_recipe(str(tmp_path / "saved.yml")).option_values == {"max_seq_len": 5}


def test_list_and_show():
    listed = json.loads(harmony("recipe", "list", "--json").stdout)
    assert [recipe["name"] for recipe in listed] == bundled_names() and AGENTS in bundled_names()
    assert harmony("recipe", "list").stdout.count("not run on a GPU") == sum(not r["ran_on_gpu"] for r in listed)
    assert "max_draft_len: 3  # the playbook has 5" in harmony("recipe", "show", AGENTS).stdout
    wrong = harmony("recipe", "show", "gpt-oss-120b-egle3")
    assert wrong.exit_code == 2 and "Did you mean gpt-oss-120b-eagle3?" in wrong.stderr


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (HEAD + "flgs: {}", "line 4: flgs: Extra inputs are not permitted. Did you mean flags?"),
        (HEAD + "settings:\n  resume: 1", "line 5: there is no setting 'resume'. Did you mean resumes?"),
        (HEAD + "settings:\n  engine: fast", "line 5: engine must be one of"),
        (HEAD + "flags:\n  port: [1]", "line 5: flags.port: must be"),
        (HEAD + "nodes: two", "line 4: nodes: Input should be a valid integer"),
        (HEAD + "options: gone.yml", "gone.yml: No such file"),
        (HEAD.replace("1", "2"), "Upgrade"),
        (HEAD.replace("model: m\n", ""), "model: Field required"),
        ("enable_autotuner: false", "not a recipe"),
        (HEAD + 'options: "a\\0b"', "line 4: options: must be one line"),
        (HEAD + "options: [a]", "line 4: options: must be the options"),
        (HEAD + 'options: ""', "line 4: options: must be one line"),
        (HEAD + 'flags: {host: "a\\0"}', "line 4: flags.host: must be"),
        (HEAD + "flags:\n  max batch size: 4", "line 5: flags.max batch size: not the name of a flag"),
        (HEAD + "nodes: -1", "line 4: nodes: Input should be greater than 0"),
        (HEAD + "nodes: 0", "line 4: nodes: Input should be greater than 0"),
        (HEAD + "model: n", "line 4: model is given twice"),
        (HEAD + "flags:\n  port: 1\n  port: 2", "line 6: port is given twice"),
        (HEAD + "flags:\n  tp_size: 1\n  --tensor_parallel_size: 2", "line 6: --tensor_parallel_size and tp_size are"),
        (HEAD + "summary: 2026-13-45", "line 4: 2026-13-45 looks like a YAML timestamp"),
        (HEAD + "\nran_on_gpu: !!bool maybe", "line 5: maybe looks like a YAML bool"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, says):
    (tmp_path / "r.yml").write_text(text)
    result = harmony("recipe", "show", tmp_path / "r.yml")
    assert result.exit_code == 2 and says in result.stderr


@pytest.mark.parametrize(
    ("recipe", "options", "status", "says"),
    [
        ("options: o.yml", "a:\n\xa0\xa0b: 3", 2, "line 2: a no-break space"),
        ("options: o.yml", "max_seq_len: 1\nmax_seq_len: 2", 0, "line 2: max_seq_len is given twice"),
        ("options: ../o.yml", "max_seq_len: 1", 2, "line 4: only the recipe's folder is mounted"),
        ("flags: {port: many}", "", 2, "line 4: the port 'many' is not a valid"),
        ("flags: {port: 8355, host: 0.0.0.0}", "", 0, "--host 0.0.0.0 --port 8355"),
    ],
)
def test_an_export_heeds_the_whole_recipe(tmp_path, recipe, options, status, says):
    (folder := tmp_path / "mine").mkdir()
    (folder / "recipe.yml").write_text(HEAD + recipe)
    for file in (folder / "o.yml", tmp_path / "o.yml"):
        file.write_text(options)
    result = harmony("recipe", "export", folder, "--as", "docker")
    assert result.exit_code == status and says in result.output


def test_only_a_whole_draft_on_one_machine_is_pinned_to_its_folder(cached):
    def draft(**environment):
        return invoked(**environment).options["speculative_config"]["speculative_model_dir"]

    snapshot = cached(DRAFT)
    assert (draft(), draft(TLLM_SPAWN_PROXY_PROCESS="1")) == (str(snapshot), DRAFT)
    (snapshot / "model.safetensors").unlink()
    assert draft() == DRAFT


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_the_merged_options_are_never_a_file_that_could_be_left_behind(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")  # upstream puts a socket here, whose path must be short
    with hosts.serve(host, "--harmony-recipe", "gpt-oss-20b", speculation=False, env={"TMPDIR": str(folder)}) as server:
        assert server.chat("word " * 9000).content == "Done."  # so the recipe's chunked prefill has arrived
        assert not list(folder.glob("*.yml"))
    assert not list(folder.glob("*.yml"))
