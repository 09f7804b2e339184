"""An existing FastAPI app with its own auth, CORS and plans. The lines that limit it end in `# added`.

Run it with `python examples/try_fastapi_app.py`.
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.middleware.cors import CORSMiddleware
from openai import AsyncOpenAI
from pydantic import BaseModel

from gateway_middleware import GatewayMiddleware, Principal, report_usage  # added


class User(BaseModel):
    name: str
    plan: str


class Question(BaseModel):
    text: str


# A stub for the app's session store.
SESSIONS = {"alice-token": User(name="alice", plan="free"), "bob-token": User(name="bob", plan="pro")}


def get_current_user(request: Request) -> User:
    if user := SESSIONS.get(request.headers.get("x-session", "")):
        return user
    raise HTTPException(401, "Please sign in.")


def identify_principal(request: Request) -> Principal:  # added
    user = get_current_user(request)  # added
    return Principal(user.name, groups=[user.plan])  # added


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with AsyncOpenAI(base_url=os.environ["PROVIDER_URL"], api_key=os.environ["PROVIDER_KEY"]) as model:
        yield {"model": model}


app = FastAPI(lifespan=lifespan)
limits = {"default_user": {"qpm": 3}, "per_member": {"pro": {"qpm": 60, "tpm": 50_000}}}  # added
config = {"services": {"ask": {"paths": ["/ask"], "limits": limits}}}  # added
app.add_middleware(GatewayMiddleware, config=config, identify=identify_principal)  # added
# CORS is added last, which makes it the outermost middleware, so that a browser can read a 429 too.
app.add_middleware(
    CORSMiddleware,
    allow_origins=["https://app.example.com"],
    allow_methods=["POST"],
    allow_headers=["x-session"],
    expose_headers=["retry-after"],  # added
)


@app.post("/ask")
async def answer_question(
    question: Question, user: Annotated[User, Depends(get_current_user)], request: Request
):
    completion = await request.state.model.chat.completions.create(
        model=os.environ["PROVIDER_MODEL"], messages=[{"role": "user", "content": question.text}]
    )
    report_usage(request, completion.usage)  # added
    return {"user": user.name, "answer": completion.choices[0].message.content}


@app.get("/health")
def get_health():
    return {"ok": True}
