"use strict";
// A click on a heading sorts the table by that column, and a second click reverses the order.
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const cell of heading.parentElement.cells) cell.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const compareRows = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      const [x, y] = [a.dataset.value, b.dataset.value];
      if (x === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      return x && y ? sign * (x - y) : !x - !y; // empty cells go last
    };
    body.append(...[...body.rows].sort(compareRows));
  });
}
