import os
import subprocess
from pathlib import Path

import httpx
import psycopg


def test_the_generated_client_is_well_typed_and_buys_and_spends_credits(dev):
    printed, _ = dev(TALLYHOOK_ADMIN__APP_TOKEN="its-own-token")
    settings = os.environ | {"TALLYHOOK_URL": printed["Console"].rstrip("/"), "TALLYHOOK_APP_TOKEN": "its-own-token"}
    with psycopg.connect(printed["Database"]) as database:
        database.execute("""SELECT tallyhook.define_plan('pack', '{price_pack}', credits => '{"renders": 500}')""")

    def run(command):
        return subprocess.check_output(command.split(), cwd=Path(__file__).parent, env=settings, text=True)

    run("npm run generate")
    run("npm run check")
    checkout_url = run("node build/render.js 42 job-1").split()[-1]
    assert httpx.post(checkout_url, data={"action": "pay"}, timeout=30).status_code == 303
    for job, left in [("job-1", 499), ("job-1", 499), ("job-2", 498)]:
        assert run(f"node build/render.js 42 {job}") == f"Rendered. Credits left: {left}.\n"
