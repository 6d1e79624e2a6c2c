import load


def test_mixed_requests_give_their_solo_answers(flags: list[str]) -> None:
    assert load.run([*flags, "--pp", "2"], requests=150, clients=16, texts=3)["faults"] == []
