// The page's half of test_browser.py: runs each job of jobs.json, and posts the results.
import { load } from "./bundle/attn_tune.js";

const bytesOf = (text) => Uint8Array.from(atob(text), (x) => x.charCodeAt(0));
const textOf = (bytes) => btoa(Array.from(bytes, (x) => String.fromCharCode(x)).join(""));

async function run(device, bundle, { method, positional, options, buffers, results }) {
  const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const made = Object.fromEntries(
    Object.entries(buffers).map(([name, text]) => {
      const data = bytesOf(text),
        buffer = device.createBuffer({ size: data.length, usage });
      device.queue.writeBuffer(buffer, 0, data);
      return [name, buffer];
    }),
  );
  const bound = (x) => (x?.buffer ? { ...x, buffer: made[x.buffer] } : x);
  try {
    await bundle[method](
      ...positional.map(bound),
      Object.fromEntries(Object.entries(options).map(([k, x]) => [k, bound(x)])),
    );
  } catch (error) {
    return { error: error.message };
  }
  return Object.fromEntries(
    await Promise.all(
      results.map(async (name) => {
        const { size } = made[name],
          encoder = device.createCommandEncoder();
        const copy = device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
        encoder.copyBufferToBuffer(made[name], 0, copy, 0, size);
        device.queue.submit([encoder.finish()]);
        await copy.mapAsync(GPUMapMode.READ);
        return [name, textOf(new Uint8Array(copy.getMappedRange()))];
      }),
    ),
  );
}

async function runAll() {
  const report = {};
  for (const [kind, jobs] of Object.entries(await (await fetch("jobs.json")).json())) {
    const adapter = await navigator.gpu.requestAdapter();
    const { maxComputeWorkgroupStorageSize } = adapter.limits;
    const best = { requiredFeatures: ["subgroups"], requiredLimits: { maxComputeWorkgroupStorageSize } };
    const device = await adapter.requestDevice(kind === "best" ? best : {}),
      bundle = await load(device);
    report[kind] = { subgroups: bundle.subgroups };
    for (const [name, job] of Object.entries(jobs)) report[kind][name] = await run(device, bundle, job);
  }
  return report;
}

const report = await runAll().catch((error) => ({ error: error.stack }));
await fetch("report", { method: "POST", body: JSON.stringify(report) });
