// Runs ahead of the user's code, with the same permissions. The host puts `settings` before this.

const NOTES = 11; // as in `wire`
const MOST_NOTES = 100;
const LONGEST_NOTE = 4300;
const { Deno, Error, Object, Reflect, String, process } = globalThis; // A cell may declare these.
const builtIn = (name) => process.getBuiltinModule(name);
const { stringify } = JSON;
const encoder = new TextEncoder();
const told = new Set();

function send(line) {
  const data = encoder.encode(`${line}\n`);
  for (let sent = 0; sent < data.length; ) sent += builtIn("fs").writeSync(NOTES, data, sent);
}

function tell(message) {
  try {
    const note = stringify([String(message).slice(0, LONGEST_NOTE), Deno.cwd()]);
    if (told.size >= MOST_NOTES || told.has(note)) return;
    told.add(note);
    send(`! ${note}`);
  } catch {
    // The code has closed the channel or removed its folder. It was refused all the same.
  }
}

// Every refusal makes one of these, so the host hears of it even if the code catches it.
Object.setPrototypeOf(Deno.errors.NotCapable, function (message, options) {
  tell(message);
  const error = Reflect.construct(Error, [message, options], new.target);
  Error.captureStackTrace(error, new.target);
  return error;
});

/** A global that is made when first used, and that the code may replace. */
function offer(name, make) {
  const set = (value) => {
    Object.defineProperty(globalThis, name, { value, writable: true, configurable: true });
    return value;
  };
  Object.defineProperty(globalThis, name, { get: () => set(make()), set, configurable: true });
}

const folder = Deno.cwd();
const main = { exports: {} };
offer("module", () => main);
offer("exports", () => main.exports);
offer("__dirname", () => folder);
offer("__filename", () => builtIn("url").fileURLToPath(Deno.mainModule));
offer("require", () => Object.assign(builtIn("module").createRequire(`${folder}/_`), { main }));

if (settings.namesStdin) {
  // Deno opens /dev/stdin only for code that has every permission.
  const fs = builtIn("fs");
  const read = fs.readFileSync;
  fs.readFileSync = (path, options) => read(path === "/dev/stdin" ? 0 : path, options);
  builtIn("module").syncBuiltinESMExports();
}

async function callTool(tool, given) {
  const path = Deno.env.get("RINGFENCE_TOOLS") ?? "/.ringfence/run/tools";
  const [first] = given;
  const named = given.length === 1 && first?.constructor === Object;
  const request = { tool, arguments: named ? first : {}, positional: named ? [] : given };
  const data = encoder.encode(stringify(request));
  const connection = await Deno.connect({ transport: "unix", path });
  try {
    for (let sent = 0; sent < data.length; ) sent += await connection.write(data.subarray(sent));
    await connection.closeWrite();
  } catch {
    // It was too large, as the answer says.
  }
  let text = "";
  for await (const part of connection.readable.pipeThrough(new TextDecoderStream())) {
    text += part;
    if (part.endsWith("\n")) break;
  }
  const answer = text ? JSON.parse(text) : { failed: "the host did not answer" };
  if ("result" in answer) return answer.result;
  const name = "denied" in answer ? "Denied" : "ToolError";
  throw Object.assign(new Error(answer.denied ?? answer.failed), { name });
}

if (settings.tools) {
  // Any name is a tool, so that a refusal comes from the host, with its reason, and is recorded.
  const get = (_, name) =>
    typeof name === "string" && name !== "then" ? (...given) => callTool(name, given) : undefined;
  offer("tools", () => new Proxy({}, { get }));
}

globalThis[Symbol.for("ringfence.channel")] = { send, tell, told };
