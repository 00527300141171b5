// The client table, with filtering, search and sorting. Only the visible rows are in the DOM.

const COLUMNS = ["device", "state", "board", "temp", "samples", "accuracy", "up", "down", "last error"];
const PAGE_SIZE = 50;
const GROUP_FILTERS = { all: () => true, unhealthy: (client) => client.inTrouble, pending: (client) => client.awaited };
const headerRow = document.getElementById("columns");
const tableBody = document.getElementById("rows");
const filterBar = document.getElementById("filters");
const searchInput = document.getElementById("search");
const countLabel = document.getElementById("count");
const moreButton = document.getElementById("more");
const compareNatural = new Intl.Collator("en", { numeric: true }).compare;

let clients = [];
let stateNames = [];
let viewOptions = { filter: "all", sortColumn: null, sortDirection: 1, rowLimit: PAGE_SIZE };

function updateViewOptions(changes) {
  viewOptions = { ...viewOptions, rowLimit: PAGE_SIZE, ...changes };
  renderTable();
}

// Assigning `textContent` clears the user's text selection, so unchanged text is skipped.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function appendButton(parent, onclick) {
  return parent.appendChild(Object.assign(document.createElement("button"), { onclick }));
}

function getPredicate(filter) {
  return GROUP_FILTERS[filter] ?? ((client) => client.state === filter);
}

function compareClients(a, b) {
  const { sortColumn: column, sortDirection } = viewOptions;
  const idOrder = compareNatural(a.cells.device, b.cells.device);
  if (column === null) return b.inTrouble - a.inTrouble || idOrder;
  const emptyLastOrder = !a.cells[column] - !b.cells[column];
  const valueOrder =
    column in a.numbers ? a.numbers[column] - b.numbers[column] : compareNatural(a.cells[column], b.cells[column]);
  return emptyLastOrder || sortDirection * valueOrder || idOrder;
}

function renderFilters() {
  [...Object.keys(GROUP_FILTERS), ...stateNames].forEach((filter, index) => {
    const button = filterBar.children[index] ?? appendButton(filterBar, () => updateViewOptions({ filter }));
    const clientCount = clients.filter(getPredicate(filter)).length;
    const label = filter === "all" ? `device${clientCount === 1 ? "" : "s"}` : filter;
    button.dataset.state = filter;
    button.hidden = clientCount === 0 && filter !== viewOptions.filter;
    button.setAttribute("aria-pressed", filter === viewOptions.filter);
    setText(button, `${clientCount.toLocaleString("en")} ${label}`);
  });
}

function renderRow(row, client) {
  row.dataset.state = client.state;
  row.style.setProperty("--progress", ["training", "uploading"].includes(client.state) ? client.progress : 0);
  COLUMNS.forEach((column, index) => {
    const cell = row.cells[index] ?? row.insertCell();
    cell.dataset.column = column;
    cell.classList.toggle("empty", !client.cells[column]);
    setText(cell.firstChild ?? cell.appendChild(document.createElement("span")), client.cells[column]);
  });
}

function renderTable() {
  const query = searchInput.value.trim().toLowerCase();
  const matchesQuery = ({ cells }) =>
    `${cells.device}\n${cells.board}\n${cells["last error"]}`.toLowerCase().includes(query);
  const matches = clients.filter(getPredicate(viewOptions.filter)).filter(matchesQuery).sort(compareClients);
  const visibleClients = matches.slice(0, viewOptions.rowLimit);
  visibleClients.forEach((client, index) => renderRow(tableBody.rows[index] ?? tableBody.insertRow(), client));
  while (tableBody.rows.length > visibleClients.length) tableBody.deleteRow(-1);

  renderFilters();
  for (const heading of headerRow.children) {
    const order = viewOptions.sortDirection > 0 ? "ascending" : "descending";
    heading.setAttribute("aria-sort", heading.dataset.column === viewOptions.sortColumn ? order : "none");
  }
  moreButton.hidden = visibleClients.length === matches.length;
  if (!clients.length) setText(countLabel, "No device has connected.");
  else if (!matches.length) setText(countLabel, "No device matches.");
  else if (moreButton.hidden) setText(countLabel, "");
  else setText(countLabel, `${visibleClients.length} of ${matches.length.toLocaleString("en")}`);
}

function sortByColumn(column) {
  const sortDirection = column === viewOptions.sortColumn ? -viewOptions.sortDirection : 1;
  updateViewOptions({ sortColumn: column, sortDirection });
}

export function renderClients(latestClients, stateCounts) {
  clients = latestClients;
  stateNames = Object.keys(stateCounts);
  renderTable();
}

for (const column of COLUMNS) {
  const heading = headerRow.appendChild(document.createElement("th"));
  heading.dataset.column = column;
  appendButton(heading, () => sortByColumn(column)).textContent = column;
}
searchInput.addEventListener("input", () => updateViewOptions({}));
moreButton.addEventListener("click", () => updateViewOptions({ rowLimit: 2 * viewOptions.rowLimit }));
