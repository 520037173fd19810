"""Flags and RouterArgs, as sglang-router's users and the RL frameworks use them."""

import argparse
import pickle
from dataclasses import asdict
from importlib.metadata import version

import pytest

from fastlb import RouterArgs
from fastlb.cli import main
from fastlb.policies import PolicyOptions

# sglang-router's names and defaults, but for the limit on concurrency and dp_aware.
DEFAULTS = {
    **{"host": "127.0.0.1", "port": 30000, "worker_urls": [], "prefill_urls": [], "decode_urls": []},
    **{"mini_lb": False, "pd_disaggregation": False, "dp_aware": None, "api_key": None, "log_dir": None},
    **{"policy": "cache_aware", "prefill_policy": None, "decode_policy": None, "cache_threshold": 0.3},
    **{"balance_abs_threshold": 64, "balance_rel_threshold": 1.5, "eviction_interval_secs": 120},
    **{"max_tree_size": 2**26, "max_payload_size": 512 * 2**20, "max_idle_secs": 14400, "assignment_mode": "random"},
    **{"worker_startup_timeout_secs": 600, "worker_startup_check_interval": 30, "shutdown_grace_period_secs": 180},
    **{"service_discovery": False, "selector": {}, "prefill_selector": {}, "decode_selector": {}},
    **{"service_discovery_port": 80, "service_discovery_namespace": None, "model_path": None, "tokenizer_path": None},
    **{"bootstrap_port_annotation": "sglang.ai/bootstrap-port", "request_id_headers": None, "cors_allowed_origins": []},
    **{"request_timeout_secs": 1800, "max_concurrent_requests": -1, "queue_size": 100, "queue_timeout_secs": 60},
    **{"rate_limit_tokens_per_second": None, "disable_retries": False, "retry_max_retries": 5},
    **{"retry_initial_backoff_ms": 50, "retry_max_backoff_ms": 30000, "retry_backoff_multiplier": 1.5},
    **{"retry_jitter_factor": 0.2, "health_failure_threshold": 3, "health_success_threshold": 2},
    **{"health_check_timeout_secs": 5, "health_check_interval_secs": 60, "health_check_endpoint": "/health"},
    **{"cb_failure_threshold": 10, "cb_success_threshold": 3, "cb_timeout_duration_secs": 60},
    **{"cb_window_duration_secs": 120, "disable_circuit_breaker": False, "disable_health_check": False},
}
ONLY_FROM_FLAGS = {"log_level": "info", "prometheus_host": "127.0.0.1", "prometheus_port": 29000}
PEERS_FLAGS = [
    *("--enable-rl", "--control-plane-audit-enabled"),
    *("--reasoning-parser qwen3", "--tool-call-parser=json", "--jwt-issuer x"),
    *("--mcp-config-path x", "--history-backend redis", "--redis-url x", "--postgres-db-url x", "--oracle-username x"),
    *(
        "--control-plane-api-keys x",
        "--backend openai",
        "--control-plane-api-keys=y",
        "--mesh-port 1",
        "--enable-mesh",
    ),
]


def parse(line, **how):
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser, **how)
    return RouterArgs.from_cli_args(parser.parse_args(line.split()), how.get("use_router_prefix", False))


def refusal(line, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--port", "0", "--prometheus-port", "0", *line.split()])
    assert ended.value.code
    return f"{capsys.readouterr().err}{ended.value.code}".rpartition("error:")[2]


def test_defaults():
    assert vars(RouterArgs()).items() >= (DEFAULTS | dict.fromkeys(ONLY_FROM_FLAGS)).items()
    assert vars(parse("")).items() >= (DEFAULTS | ONLY_FROM_FLAGS).items()


@pytest.mark.parametrize("prefix", ["", "router-"])
def test_every_number_and_switch_has_its_flag(prefix):
    for name, default in DEFAULTS.items():
        if isinstance(default, int | float) and name != "port":
            value = True if default is False else 7
            line = f"--{prefix}{name.replace('_', '-')} {'' if value is True else value}"
            assert getattr(parse(line, use_router_prefix=bool(prefix)), name) == value


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        (
            "--prefill http://a:1 9000 --prefill http://b:1",
            "prefill_urls",
            [("http://a:1", 9000), ("http://b:1", None)],
        ),
        ("--prefill http://a:1 NONE", "prefill_urls", [("http://a:1", None)]),
        ("--decode http://a:1 --decode http://b:1", "decode_urls", ["http://a:1", "http://b:1"]),
        ("--worker-urls http://a:1 http://b:1", "worker_urls", ["http://a:1", "http://b:1"]),
        ("--worker-urls", "worker_urls", []),
        ("--selector app=sglang tier=a", "selector", {"app": "sglang", "tier": "a"}),
        ("--prefill-selector role=p", "prefill_selector", {"role": "p"}),
        ("--request-id-headers a b", "request_id_headers", ["a", "b"]),
        ("--prometheus-duration-buckets 0.5 2", "prometheus_duration_buckets", [0.5, 2]),
        ("--tls-cert-path c", "server_cert_path", "c"),
        ("--policy Round-Robin", "policy", "round_robin"),
    ],
)
def test_flag(line, field, value):
    assert getattr(parse(line), field) == value


def test_prefixed_flags_live_beside_a_trainers_own():
    parser = argparse.ArgumentParser()
    for flag in ("--host", "--port", "--prefill", "--selector", "--policy"):
        parser.add_argument(flag)
    RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)
    line = "--host h --policy ppo --prefill mine --selector mine --router-policy manual --router-decode http://a:1"
    args = RouterArgs.from_cli_args(parser.parse_args(line.split()), use_router_prefix=True)
    assert (args.host, args.port, args.policy) == ("h", 30000, "manual")
    assert (args.prefill_urls, args.decode_urls, args.selector) == ([], ["http://a:1"], {})


@pytest.mark.parametrize("prefix", ["", "router-"])
@pytest.mark.parametrize(("line", "value"), [("", None), ("--dp-aware", True), ("--no-dp-aware", False)])
def test_dp_aware_has_three_values(prefix, line, value):
    assert parse(line.replace("--", f"--{prefix}"), use_router_prefix=bool(prefix)).resolved().dp_aware is value


@pytest.mark.parametrize("line", ["--log-format JSON", "--log-json"])
def test_either_flag_asks_for_a_json_log(line):
    assert parse(line).resolved().log_format == "json"


def test_the_state_comes_from_the_environment_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("FASTLB_STATE", "redis://:hunter2@127.0.0.1:1\n")
    args = RouterArgs().resolved()
    assert args.state == "redis://:hunter2@127.0.0.1:1" and "hunter2" not in repr(args)


def test_args_pickle():
    args = parse("--pd-disaggregation --prefill http://a:1 9000 --selector a=b --api-key k")
    assert pickle.loads(pickle.dumps(args)) == args


@pytest.mark.parametrize("line", PEERS_FLAGS)
def test_peers_flag_that_fastlb_lacks_is_refused_by_name(line, capsys):
    assert line.replace("=", " ").split()[0] in refusal(line, capsys)


@pytest.mark.parametrize("line", PEERS_FLAGS)
def test_a_trainer_that_skips_unknown_flags_still_refuses_them(line, capsys):
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)
    line = line.replace("--", "--router-")
    with pytest.raises(SystemExit):
        parser.parse_known_args(line.split())
    assert f"fastlb has no {line.replace('=', ' ').split()[0]};" in capsys.readouterr().err


def test_an_attribute_that_would_change_access_is_refused():
    args = RouterArgs()
    args.jwt_issuer = "x"
    with pytest.raises(ValueError, match="jwt_issuer"):
        args.resolved()


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("", []),
        ("--policy random", []),
        ("--tokenizer-cache-enable-l0", ["--tokenizer-cache-enable-l0"]),
        ("--bucket-adjust-interval-secs 9 --max-idle-secs 9", ["--max-idle-secs", "--bucket-adjust-interval-secs"]),
        ("--assignment-mode min_load --policy consistent_hashing", ["--assignment-mode"]),
        ("--assignment-mode min_load --pd-disaggregation --decode-policy manual", []),
        ("--balance-abs-threshold 0 --policy consistent_hashing", []),
        ("--balance-abs-threshold 0 --mini-lb", ["--balance-abs-threshold"]),
    ],
)
def test_an_option_without_effect_gets_a_notice(line, idle):
    assert [notice.partition(" has no effect: ")[0] for notice in parse(line).resolved().notices()] == idle


def test_policies_have_the_routers_defaults():
    assert vars(RouterArgs()).items() >= asdict(PolicyOptions()).items()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--prefill-policy bucket", "bucket"),
        ("--worker-urls htp://127.0.0.1:1", "htp://127.0.0.1:1"),
        ("--worker-urls http:/127.0.0.1:1", "http:/127.0.0.1:1"),
        ("--worker-urls http://127.0.0.1:port", "http://127.0.0.1:port"),
        ("--worker-urls http://::1:1", "[IPV6]"),
        ("--worker-urls http://127.0.0.1:1/a?b", "plain path"),
        ("--worker-urls grpc://127.0.0.1:1/a", "leave out the path"),
        ("--pd-disaggregation --prefill http://127.0.0.1:1 soon", "soon"),
        ("--worker-urls http://127.0.0.1:1 --decode http://127.0.0.1:1", "two roles"),
        ("--retry 3", "could match"),
        ("--admin-allow 10.0.0.0/33", "10.0.0.0/33"),
        ("--cache-threshold 2", "--cache-threshold"),
        ("--request-timeout-secs nan", "--request-timeout-secs"),
        ("--queue-size -1", "--queue-size"),
        ("--port 70000", "--port"),
        ("--tls-cert-path /missing/cert.pem", "/missing/cert.pem"),
        ("--ca-cert-paths /missing/ca.pem", "/missing/ca.pem"),
    ],
)
def test_mistake_is_named(line, named, capsys):
    assert named in refusal(line, capsys)


def test_help_lists_the_flags(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--help"])
    assert ended.value.code == 0 and "--pd-disaggregation" in capsys.readouterr().out


def test_version(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["--version"])
    assert ended.value.code == 0 and capsys.readouterr().out == f"fastlb {version('fastlb')}\n"
