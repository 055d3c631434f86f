"""Finds the actions in a reply, in time linear in its length."""

import re

from rollmesh.config.compat.grl import AgentConfig

THINK, ANSWER, ANSWER_END = "<think>", "<answer>", "</answer>"
_THOUGHT_THEN_ANSWER = re.compile(r"</think>\s*<answer>")


def prefill(agent: AgentConfig) -> str:
    if not agent.use_think_answer_token:
        return ""
    return THINK if agent.enable_think else ANSWER


def answer_in(reply: str, agent: AgentConfig) -> str:
    """The first answer block's text, or nothing. The reply may come with or without its prefill."""
    reply = prefill(agent) + reply
    if agent.enable_think:
        thought = reply.find(THINK)
        found = _THOUGHT_THEN_ANSWER.search(reply, thought) if thought >= 0 else None
        start = found.end() if found else -1
    else:
        start = reply.find(ANSWER)
    end = reply.find(ANSWER_END, start) if start >= 0 else -1
    if end >= 0:
        return reply[start:end].rpartition(ANSWER)[2].strip()
    if agent.use_custom_prompt:  # such a prompt need not ask for tags
        for tag in (THINK, "</think>", ANSWER):
            reply = reply.rpartition(tag)[2]
        return reply.partition(ANSWER_END)[0].strip()
    return ""


def actions_in(reply: str, agent: AgentConfig, split: bool = True) -> list[str]:
    answer = answer_in(reply, agent)
    parts = map(str.strip, answer.split(agent.action_separator)) if split else [answer]
    return list(filter(None, parts))[: agent.max_actions_per_turn]
