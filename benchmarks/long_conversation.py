"""The part of bench.py that counts how much of a long conversation its requests have to wait for."""

from support import hosts
from support.conversations import LIKE_A_RECIPE, Chat, loop_script, tokens_waited_for, wait_until_read_ahead
from trtllm_harmony_fix.harmony.tokens import START

USER_TURNS, STEPS_A_TURN = 5, 10
REASONING_WORDS, RESULT_WORDS = 40, 200
CONTEXT, LONG_REASONING, LONG_RESULT = 131_072, 1000, 1500  # tokens


def waited_over_new(server, *, returns_reasoning, reads_ahead):
    """A token is new if the model has neither read nor written it: the instructions, the messages and the results."""
    client, waited = Chat(server, returns_reasoning=returns_reasoning), 0
    client.history.append({"role": "system", "content": f"{returns_reasoning} " + "You are a coding agent. " * 200})
    result, new = " ".join(map(str, range(RESULT_WORDS))), 0
    for turn in range(USER_TURNS):
        client.say(marker := loop_script(server, STEPS_A_TURN - 1, words=REASONING_WORDS), result=lambda call: result)
        requests = server.engine_requests(marker)
        assert len(requests) == STEPS_A_TURN
        waited += sum(map(tokens_waited_for, requests))
        new += sum(new_tokens(request) for request in requests[0 if turn else 1 :])
        new += 0 if turn else len(requests[0]["prompt_tokens"])
        if reads_ahead:
            wait_until_read_ahead(server, marker)
    return waited / new


def to_a_full_context(server, *, returns_reasoning):
    """One tool loop, until a reply is cut or a prompt is refused. Gives the same ratio, and the number of steps."""
    call = {"name": "get_weather", "arguments": {"city": "Rome"}}
    turns = [{"reasoning": f"{step}:" + " so" * (LONG_REASONING - 2), "call": call} for step in range(100)]
    client, marker = Chat(server, returns_reasoning=returns_reasoning), server.script(turns=turns)
    client.history.append({"role": "user", "content": marker})
    client.until_full(result=lambda call: " it" * LONG_RESULT)
    first, *later = requests = server.engine_requests(marker)
    assert len(later[-1]["prompt_tokens"]) > CONTEXT - 2 * (LONG_REASONING + LONG_RESULT)
    new = len(first["prompt_tokens"]) + sum(map(new_tokens, later))
    return sum(map(tokens_waited_for, requests)) / new, len(requests)


def new_tokens(request):
    """Its last message, and the two tokens that open the model's turn."""
    tokens = request["prompt_tokens"][:-2]
    return tokens[::-1].index(START) + 1 + 2


def report(host):
    print("\nTokens waited for over tokens that were new (a client that returns reasoning, and one that does not)")
    for name, command in [("ours", hosts.OURS), *[("stock", hosts.STOCK)] * (host == "real")]:
        with hosts.serve(host, command=command, yaml=LIKE_A_RECIPE, speculation=False) as server:
            ratios = [waited_over_new(server, returns_reasoning=r, reads_ahead=name == "ours") for r in (True, False)]
            steps = f"{USER_TURNS * STEPS_A_TURN} steps with {USER_TURNS} user turns"
            print(f"  {name:<8}{ratios[0]:7.2f}{ratios[1]:7.2f}   {steps}")
            if name == "ours":
                (returned, few), (restored, many) = (
                    to_a_full_context(server, returns_reasoning=r) for r in (True, False)
                )
                print(f"  {name:<8}{returned:7.2f}{restored:7.2f}   to a full context, in {few} and {many} steps")
