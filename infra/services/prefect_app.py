"""Creates the embedded Prefect server's app, with transactions that wait for SQLite's write lock."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from prefect.server.api import server
from prefect.server.database.configurations import SQLITE_BEGIN_MODE, AioSqliteConfiguration
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction

from omnigrpo.core.patching import replace_attribute

_begin_transaction = AioSqliteConfiguration.begin_transaction


def create_app() -> Any:
    replace_attribute(AioSqliteConfiguration, "begin_transaction", _begin_with_write_lock)
    return server.create_app()


@asynccontextmanager
async def _begin_with_write_lock(
    configuration: AioSqliteConfiguration, session: AsyncSession, with_for_update: bool = False
) -> AsyncIterator[AsyncSessionTransaction]:
    """Take the write lock at the start, where SQLite waits for it.

    Most of Prefect's transactions read first. If anyone else writes before their first write, SQLite fails
    them at once as "database is locked", and the request gets a 503 that the UI does not retry.
    """
    async with _begin_transaction(configuration, session, with_for_update=True) as transaction:
        await session.connection()
        # A reader that this transaction opens must not wait for the lock that it holds.
        token = SQLITE_BEGIN_MODE.set("DEFERRED")
        try:
            yield transaction
        finally:
            SQLITE_BEGIN_MODE.reset(token)
