// Works out what limits the speed, from where the time of the recent steps went.

const ADVICE = {
  Prefill: [
    "Reading prompts",
    "Prefill took most of the time. A prompt that starts like an earlier one reuses its work.",
  ],
  Decode: [
    "Decoding",
    "Each token reads the weights, so a smaller quantization or faster memory helps most.",
  ],
  GPU: ["The GPU", "The host mostly waits for the GPU, so the expert cache is not the limit."],
  CPU: [
    "Experts on the CPU",
    "Uncached experts take the most time. Try more threads, or more room for the expert cache.",
  ],
  Transfer: [
    "The bus to the GPU",
    "Streaming experts takes the most time. For prompts, try a larger prefill_chunk.",
  ],
  Host: ["The host", "The work between steps, such as sampling, takes the most time."],
};

/** Returns where the time of `work` went, as `[name, seconds]` pairs. */
export function timeParts({ prefill, decode, experts }) {
  if (!experts) {
    return [
      ["Decode", decode.seconds],
      ["Prefill", prefill.seconds],
    ];
  }
  const waited = experts.gpu_s + experts.cpu_s + experts.transfer_s;
  return [
    ["GPU", experts.gpu_s],
    ["Transfer", experts.transfer_s],
    ["CPU", experts.cpu_s],
    ["Host", Math.max(prefill.seconds + decode.seconds - waited, 0)],
  ];
}

/** Returns the name of the limit and a sentence of advice. `replies` is as in `/stats`. */
export function bottleneck(work, { running, waiting, sequences }) {
  if (waiting > 0 && running >= sequences) {
    return [
      "The queue",
      "Replies are waiting for their turn. A larger --sequences runs more at once.",
    ];
  }
  const [largest] = timeParts(work).reduce((a, b) => (b[1] > a[1] ? b : a));
  return ADVICE[largest];
}
