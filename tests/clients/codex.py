"""Runs Codex with the recipe from the docs."""

from tests.clients.desk import CONTEXT, TASK, node_modules

QUIET = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
"""
OFFLINE = """
[features]
plugins = false
remote_plugin = false
apps = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
"""


def codex(desk, *flags, model="local", status=0, knows_context=True):
    config = desk.recipe("[model_providers.tabby]").replace('"local"', f'"{model}"')
    if not knows_context:
        config = config.replace(f"model_context_window = {CONTEXT}", "")
    (desk.home / ".codex").mkdir(exist_ok=True)
    (desk.home / ".codex" / "config.toml").write_text(QUIET + config + OFFLINE)
    program = node_modules() / ".bin" / "codex"
    return desk.run(
        [program, "exec", "--strict-config", "--skip-git-repo-check", "--ephemeral", *flags, TASK], status, KEY=desk.key
    )
