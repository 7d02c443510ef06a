"""A chat that calls a tool, speaks its answer, and at Ctrl-C forgets what it had not yet spoken.

python samples/agent/agent.py [MODEL]
"""

import sys
import time

from everkernel.text import Engine

SKIES = {"Oslo": "snow", "Paris": "rain", "Rome": "sunshine"}
PARAMETERS = {"properties": {"city": {"enum": list(SKIES)}}, "required": ["city"], "additionalProperties": False}
WEATHER = {"name": "weather", "description": "Today's weather in a city.", "parameters": PARAMETERS}

engine = Engine.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
chat = engine.conversation(tools=[WEATHER], variables={"enable_thinking": False}, max_tokens=200)
print(f"Ask about the weather in {', '.join(SKIES)}. Ctrl-C interrupts, and Ctrl-D ends.", flush=True)

spoken = 0
while True:
    try:
        calling, spoken = chat.say(input(), tool_choice={"name": "weather"}), 0
        calls = calling.result().tool_calls
        results = [call.result(f"{call.arguments['city']} has {SKIES[call.arguments['city']]}.") for call in calls]
        for delta in chat.say(*results, tool_choice="none"):
            for letter in delta.text:
                print(letter, end="", flush=True)
                spoken += 1
                time.sleep(0.03)  # The model runs far ahead of a voice.
        print(flush=True)
    except KeyboardInterrupt:
        chat.interrupt(heard=spoken)
        print(f"\n[remembered: {chat.messages[-1:]}]", flush=True)
    except EOFError:
        break
