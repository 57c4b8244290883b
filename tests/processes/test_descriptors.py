import pytest

pytestmark = [pytest.mark.realtime, pytest.mark.slow, pytest.mark.spec("ROUTE-9")]


def test_500_tenants_in_turn_fit_in_128_descriptors(spawn):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        kinds, half_read = set(), []
        with tenure.Router(data, ttl=2, on_event=lambda event: kinds.add(event.kind)) as router:
            kept = router.open_tenant(ACME, ALICE).connect(autocommit=True)
            for number in range(500):
                with router.open_tenant(ACME, f"t-{number:032}").transaction() as db:
                    for seat in "ABC":
                        book(seat)(db)
                    half_read.append(db.execute("select * from booking"))
                    half_read[-1].fetchone()
            time.sleep(2)
            book("still held")(kept)
            assert router.open_tenant(ACME, f"t-{0:032}").run(seats) == list("ABC")
        print(*sorted(kinds))
    """
    child = spawn(script)

    assert child.stdout.read().split() == ["acquired", "released", "renewed", "restored"]
    assert child.wait() == 0
