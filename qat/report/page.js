const table = document.getElementById("sites");
const body = table.tBodies[0];
const rows = [...body.rows];
const words = rows.map((row) => [...row.cells].slice(0, 3).map((cell) => cell.textContent).join(" ").toLowerCase());

document.getElementById("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase().split(/\s+/);
  rows.forEach((row, index) => (row.hidden = !wanted.every((word) => words[index].includes(word))));
  document.getElementById("shown").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
});

for (const button of table.tHead.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement;
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = rows.map((row) => {
      const cell = row.cells[heading.cellIndex];
      return { row, key: "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent };
    });
    // Empty cells stay last in both directions.
    keyed.sort((a, b) => (a.key === "") - (b.key === "") || sign * ((a.key > b.key) - (a.key < b.key)));
    body.replaceChildren(...keyed.map(({ row }) => row));
  });
}
