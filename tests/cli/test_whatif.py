import json

from lab.daemon import fetch
from router.cli import main


def test_whatif_and_a_dry_run_answer_and_change_nothing(daemon, client, measure, capsys):
    def cli(*arguments):
        code = main([*arguments, "--listen", daemon.listen])
        return code, "".join(capsys.readouterr())

    route = measure(5, 5, 20, 40, until=[None, None])
    daemon.rounds_pass(2)
    code, output = cli("whatif", "b")
    assert (code, output.splitlines()[1]) == (0, "  1 flow would move and slow down")
    assert " ".join(output.split()).endswith("f slower 10.0 20.0 a → b → z a -[x]→ z")
    [impact] = json.loads(cli("whatif", "a", "b", "--link", "a", "z", "x", "--json")[1])["flows"]
    assert (impact["after"]["links"], impact["delay_after_ms"]) == (["y"], 40)
    assert "no route" in cli("whatif", "--node", "b", "--link", "x", "--link", "y")[1]
    assert "a – z [x] failed, no route would change" in cli("whatif", "a", "z", "--link", "x")[1]
    assert cli("whatif", "--link", "a", "–", "z", "[x]") == cli("whatif", "a", "z", "--link", "x")
    assert cli("whatif")[1].startswith("None of the 3 links and relays in use would strand")
    assert cli("whatif", "mars") == (2, "router: unknown node 'mars'; expected one of: a, b, z\n")
    assert "With b drained:\n  1 flow would move" in cli("drain", "b", "--dry-run")[1]

    assert json.loads(fetch(daemon.port, "/api/whatif?node=z")[1])["effects"]["no_route"] == 1
    for query in ("targets=[1]", "targets=[{}]", "action=burn", "node=b&link=x"):
        assert fetch(daemon.port, f"/api/whatif?{query}")[0] == 400
    daemon.rounds_pass(2)
    assert client.route()["path"] == route["path"]
    assert json.loads(fetch(daemon.port, "/api/status")[1])["orders"] == []
