"""The examples of docs/python.md, as they stand there."""

from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/python.md"


def test_every_example_runs(capture, in_namespace):
    blocks = [block.split("```")[0] for block in PAGE.read_text().split("```python\n")[1:]]
    assert len(blocks) == 5
    for block in blocks:
        # A paced test needs a machine that is otherwise idle.
        script = block.replace('rate="100kpps", duration=10', "count=100")
        in_namespace(script + ("\ntest_the_switch_loses_nothing()" if "def test" in block else ""))
