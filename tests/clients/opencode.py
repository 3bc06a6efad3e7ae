"""Runs opencode with the recipe from the docs."""

from tests.clients.desk import node_modules

OFFLINE = {
    f"OPENCODE_DISABLE_{feature}": "1" for feature in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
}


def opencode(desk, edit=str, status=0):
    (desk.home / "quiet.json").write_text('{"enabled_providers": ["tabby"], "autoupdate": false, "share": "disabled"}')
    return desk.run_recipe(
        "opencode run",
        node_modules() / "opencode-linux-x64" / "bin" / "opencode",
        edit=lambda recipe: edit(recipe).replace("opencode run", "opencode run --pure"),
        status=status,
        OPENCODE_CONFIG=str(desk.home / "quiet.json"),
        npm_config_offline="true",  # or it installs a package in the background
        npm_config_registry=f"{desk.url}/npm/",
        **OFFLINE,
    )
