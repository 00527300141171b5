// Polls the coordinator and updates the page. Server data is inserted only through `textContent`, never as HTML.

import { Chart } from "./chart.js";
import { renderClients } from "./clients.js";

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 15000;
const OFFLINE_MESSAGE = "The coordinator is not responding. This is its last report.";
const getElement = (id) => document.getElementById(id);
const formatNumber = (value) => String(Number(value.toPrecision(3)));
const formatPercent = (value) => `${formatNumber(value)}%`;
const formatBytes = (byteCount) => {
  const exponent = Math.min(4, Math.floor(Math.log10(Math.max(byteCount, 1)) / 3));
  return `${formatNumber(byteCount / 1000 ** exponent)} ${["B", "kB", "MB", "GB", "TB"][exponent]}`;
};

const [metricChart, lossChart, trafficChart] = ["metric", "loss", "traffic"].map((id) => new Chart(getElement(id)));
let renderedChartKey = "";

class HttpError extends Error {}

async function fetchJson(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (!response.ok) throw new HttpError(await response.text());
  return response.json();
}

function renderRun(run) {
  document.title = `${run.name}: ${run.progress}`;
  for (const id of ["name", "method", "progress"]) getElement(id).textContent = run[id];
  getElement("pending").textContent = run.waiting;
  Object.assign(getElement("rounds"), { max: run.roundsTotal, value: run.roundsDone });
  document.body.classList.toggle("finished", run.finished);
  document.body.classList.toggle("complete", run.complete);
  renderClients(run.devices, run.states);
}

function renderCharts({ rounds, scoreName: metricName, score: metricValues, loss, up, down }) {
  metricChart.setData({
    title: metricName.replaceAll("_", " "),
    subtitle: "mean of devices",
    rounds,
    series: [{ values: metricValues }],
    format: metricName.endsWith("accuracy") ? formatPercent : formatNumber,
  });
  lossChart.setData({
    title: "loss",
    subtitle: "mean of devices",
    rounds,
    series: [{ values: loss }],
    format: formatNumber,
  });
  trafficChart.setData({
    title: "traffic",
    subtitle: "all devices",
    rounds,
    series: [{ name: "up", values: up }, { name: "down", values: down }],
    format: formatBytes,
    includeZero: true,
  });
}

async function refreshPage() {
  try {
    const run = await fetchJson("fleet.json");
    renderRun(run);
    const chartKey = `${run.runId} ${run.roundsDone}`;
    if (renderedChartKey !== chartKey) {
      renderCharts(await fetchJson("charts.json"));
      renderedChartKey = chartKey;
    }
    getElement("error").textContent = run.problem;
  } catch (error) {
    // The coordinator exits when a run is complete, so a network error is then expected.
    const networkErrorMessage = document.body.classList.contains("complete") ? "" : OFFLINE_MESSAGE;
    getElement("error").textContent = error instanceof HttpError ? error.message : networkErrorMessage;
  }
}

// `requestAnimationFrame` does not fire in a hidden tab, which suspends polling until the tab is visible.
async function runPollLoop() {
  await refreshPage();
  setTimeout(() => requestAnimationFrame(runPollLoop), POLL_INTERVAL_MS);
}
runPollLoop();
