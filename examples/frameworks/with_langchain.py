"""LangChain, whose `with_structured_output` sends a response_format. In this folder:

rollmesh train 'tasks.exit={env: "with_langchain:play", max_turns: 3, max_tokens: 128}'
"""

from typing import Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Move(BaseModel):
    way: Literal["north", "south"]


def play(base_url: str, seed: int, config: dict) -> float:
    way = ("north", "south")[seed % 2]
    model = ChatOpenAI(model="policy", base_url=base_url, api_key="unused").with_structured_output(Move)
    return float(model.invoke(f"The exit is to the {way}. Which way do you go?").way == way)
