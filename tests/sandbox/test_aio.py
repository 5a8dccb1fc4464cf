import asyncio
import inspect
import threading

import leftovers
import pytest

from ringfence import Sandbox, aio

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.once
def test_it_has_every_call_of_the_synchronous_api():
    for name in filter(lambda name: not name.startswith("_"), vars(Sandbox)):
        if callable(getattr(Sandbox, name)):
            asynchronous = getattr(aio.AsyncSandbox, name)
            assert inspect.iscoroutinefunction(asynchronous) or name == "elevate"
            assert inspect.signature(asynchronous) == inspect.signature(getattr(Sandbox, name))


@pytest.mark.harmless
def test_the_same_calls_awaited():
    async def main():
        seen = []

        async def on_output(stream, text):
            await asyncio.sleep(0)
            seen.append(text)

        assert (await aio.run_code("print(end='a')", on_output=on_output)).ok and seen == ["a"]
        jobs = [{"id": number, "command": f"echo {number}"} for number in range(5)]
        assert [result.stdout async for result in aio.run_many(jobs)] == [
            f"{n}\n" for n in range(5)
        ]
        async with aio.AsyncSandbox() as box:
            await box.files.write("a", "text")
            assert (await box.shell("cat a")).stdout == "text"
            cells = await asyncio.gather(*(box.run_cell(f"{n}") for n in range(5)))
            assert [cell.value for cell in cells] == list("01234")
            process = await box.spawn("echo b")
            assert [text async for text in process.output()] == ["b\n"]

    asyncio.run(main())


@pytest.mark.timing
def test_sandboxes_take_no_thread_each(backend):
    def helpers():
        return [each for each in threading.enumerate() if each.name == "ringfence-helper"]

    def count():
        # These may open boxes on the shared threads, which are at most 32 and end when idle.
        borrows = backend in ("bubblewrap", "qemu")
        others = [each for each in threading.enumerate() if each.name != "ringfence-helper"]
        return len(others) if borrows else threading.active_count()

    # An earlier test's idle threads would hide the ones that this takes.
    leftovers.eventually(lambda: not helpers(), True, 40)

    async def main():
        boxes = [await aio.AsyncSandbox.open()]
        before = count()
        boxes += await asyncio.gather(*(aio.AsyncSandbox.open() for _ in range(39)))
        runs = asyncio.gather(*(box.run(f"sleep 0.5; echo {n}") for n, box in enumerate(boxes)))
        await asyncio.sleep(0.2)
        during = count()
        outputs = [result.stdout for result in await runs]
        await asyncio.gather(*(box.close() for box in boxes))
        assert outputs == [f"{n}\n" for n in range(40)]
        assert during <= before

    asyncio.run(main())


@pytest.mark.parametrize("call", ["run", "shell"])
@pytest.mark.harmless
def test_cancelling_a_call_kills_its_run(call):
    async def main():
        async with aio.AsyncSandbox() as box:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(getattr(box, call)("sleep 20; true"), 0.3)
            assert (await getattr(box, call)("true")).ok
            assert leftovers.count("sleep") == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aio.run("sleep 20"), 0.1)

    asyncio.run(main())
