// The page's half of browser.py: posts the result of each request, and gets the next one in return.
import "./tvmjs.bundle.js";

const objects = [];
const complaints = [];
let tvm;
console.error = (...parts) => complaints.push(parts.map((x) => x?.error?.message ?? x).join(" "));

function decoded(value) {
  if (value?.shape) return tvm.makeShapeTuple(value.shape);
  if (value?.integer !== undefined) return tvm.scalar(value.integer, "int64");
  return value?.object === undefined ? value : objects[value.object];
}

const actions = {
  async load(file) {
    const bytes = await (await fetch(file)).arrayBuffer();
    tvm = await tvmjs.instantiate(bytes, tvmjs.createPolyfillWASI());
    tvm.initWebGPU((await tvmjs.detectGPUDevice()).device);
    tvm.beginScope();
    return tvm.createVirtualMachine(tvm.webgpu());
  },
  upload: (shape, dtype, text) => tvm.empty(shape, dtype, tvm.webgpu()).copyFromRawBytes(Uint8Array.fromBase64(text)),
  async download(tensor) {
    const copy = tvm.empty(tensor.shape, tensor.dtype, tvm.cpu()).copyFrom(tensor);
    await tvm.webgpu().sync();
    return [tensor.shape, tensor.dtype, copy.toRawBytes().toBase64()];
  },
  callGlobal: (name, ...rest) => tvm.getGlobalFunc(name)(...rest),
  callMachine: (machine, name, ...rest) => machine.getFunction(name)(...rest),
};

for (let reply = {}; ; ) {
  const [action, ...rest] = await (await fetch("next", { method: "POST", body: JSON.stringify(reply) })).json();
  try {
    const value = await actions[action](...rest.map(decoded));
    reply = value?.dispose ? { object: objects.push(value) - 1 } : { value };
  } catch (error) {
    complaints.push(error.stack ?? error);
  }
  if (complaints.length) reply = { error: complaints.splice(0).join("\n") };
}
