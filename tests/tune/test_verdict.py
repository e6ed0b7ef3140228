"""The verdict, on made-up figures."""

import json
import random

import pytest

from trtllm_harmony_fix.check.results import CheckResults, JudgedReply
from trtllm_harmony_fix.tune import report
from trtllm_harmony_fix.tune.measures import estimate, figures_of
from trtllm_harmony_fix.tune.record import Round, Trial, Tuning
from trtllm_harmony_fix.tune.verdict import verdict_on

SEED = random.Random(0)


def trial(length, speed, *, tokens=400, noise=0.01, classes=(), resumed=0, first_token=1.0, chance=SEED, **more):
    """`classes` are those of further replies in each round."""

    def one_round():
        seconds = first_token + tokens / speed * chance.gauss(1, noise)
        timing = {"output_tokens": tokens + 1, "first_token_seconds": first_token, "seconds": seconds}
        replies = [
            JudgedReply(scenario=name, api="chat", stream=True, reply_class=name, detail="a private prompt", **timing)
            for name in ("clean", "clean", *classes)
        ]
        results = CheckResults(url="u", model="m", started="", concurrency=1, replies=replies)
        results.repairs = {"recovered": 0, "resumed": resumed}
        return Round(seconds=seconds, results=results, draft_steps=100 * bool(length), accepted={1: 80, 2: 50})

    return Trial(draft_length=length, rounds=[one_round() for _ in range(5)], **more)


@pytest.mark.parametrize(
    ("others", "winner", "says"),
    [
        ([trial(1, 50), trial(3, 70), trial(5, 60)], 3, "Draft length 3 wins: a reply takes 39% less time"),
        ([trial(2, 70.5), trial(3, 70)], 2, "Within the noise of it: 3."),
        ([trial(1, 35), trial(3, 30)], 0, "speculation is slower"),
        ([trial(1, 40), trial(3, 40.8, noise=0)], 0, "no difference"),
        ([trial(3, 45, noise=0.3)], 0, "no difference"),
        ([trial(3, 60, noise=0.6, chance=random.Random(1))], 0, "More rounds"),
        ([trial(1, 50), trial(3, 70, classes=["lost_call"])], 1, "cannot win: it is more damaged, 5 of 15 against 0"),
        ([trial(3, 70, resumed=1)], 0, "each length that is faster also does worse"),
        ([trial(3, 70, classes=["error"])], 0, "more damaged"),
        ([trial(3, 70, classes=["unsupported"])], 0, "does not serve the same requests"),
        ([trial(3, 40, tokens=100)], 0, "no difference"),  # it only says less
        ([trial(3, 50, first_token=9)], 0, "speculation is slower"),
        ([trial(1, 50), trial(3, 90, unrepaired=True)], 1, "only for comparison"),
        ([trial(3, 70, failure="it went away.")], 0, "no draft length could be measured"),
    ],
)
def test_the_winner(others, winner, says):
    verdict = verdict_on([trial(0, 40), *others])
    assert verdict.winner == winner and says in " ".join([verdict.headline, *verdict.reasons])


def test_as_much_damage_as_without_speculation_is_no_obstacle():
    assert verdict_on([trial(0, 40, resumed=1), trial(3, 70, resumed=1)]).winner == 3


@pytest.mark.parametrize("baseline", [Trial(draft_length=0, failure="it did not start."), Trial(draft_length=0)])
def test_with_nothing_to_compare_there_is_no_verdict(baseline):
    assert verdict_on([baseline, trial(3, 70)]).winner is None


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.2])
def test_noise_alone_seldom_makes_a_winner(noise):
    chance = random.Random(noise)
    worlds = ([trial(length, 40, noise=noise, chance=chance) for length in (0, 1, 2, 3, 5)] for _ in range(200))
    assert sum(verdict_on(world).winner != 0 for world in worlds) <= 5


def test_intervals():
    assert estimate([9, 10, 11, None]) == pytest.approx((10, 7.517, 12.483), abs=0.01)
    assert estimate([10]) is None
    (figures,) = figures_of([trial(3, 40, noise=0)])
    assert [share.mean for share in figures.acceptance.values()] == pytest.approx([0.8, 0.5, 0])
    assert (figures.tokens_per_second.mean, figures.reply_seconds.mean) == pytest.approx((40, 11))


def test_the_report_keeps_text_as_text_and_quotes_no_reply():
    trials = [trial(0, 40), trial(3, 70, classes=["garbled"]), Trial(draft_length=5, failure="```\n# <b>\x1b[2J")]
    tuning = Tuning(conditions={"model": "```"}, machine={}, kernel_check={"checked": False}, trials=trials)
    text, lines = report.markdown(tuning), "\n".join(report.terminal(tuning)).splitlines()
    assert "█" in text and "private" not in text and "\x1b" not in text and text.count("````text") == 2
    assert max(map(len, lines)) <= 80 + len("\x1b[1m\x1b[0m")
    printed = json.loads(json.dumps(report.as_json(tuning)))
    assert (printed["winner"], [one["damaged"] for one in printed["trials"]]) == (0, [0, 5])
    assert Tuning.from_json(tuning.to_json()) == tuning
