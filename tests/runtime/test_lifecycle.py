from cgraph.runtime.lifecycle import Lifecycle


def test_a_move_is_made_only_from_its_own_state():
    lifecycle = Lifecycle("loading")
    assert not lifecycle.advance({"running": "draining"})
    assert lifecycle.advance({"loading": "cancelled", "running": "draining"})
    assert not lifecycle.advance({"loading": "running"})
    assert lifecycle.state == "cancelled"


def test_a_move_that_another_interrupts_starts_from_where_that_one_ended():
    class Interrupted(dict):
        def __getitem__(self, state):
            lifecycle.advance({"loading": "cancelled"})  # as a finaliser might
            return super().__getitem__(state)

    lifecycle = Lifecycle("loading")
    assert lifecycle.advance(Interrupted(loading="running", cancelled="draining"))
    assert lifecycle.state == "draining"
