// Opens and closes the two side panels. One that has no room beside the chat becomes a drawer.

import { byId } from "./dom.js";
import { preference, setPreference } from "./storage.js";

class Panel {
  /** `width` is the narrowest window in which the panel fits beside the chat. */
  constructor(id, width) {
    this.node = byId(id);
    this.toggle = byId(`${id}-toggle`);
    this.room = matchMedia(`(min-width: ${width})`);
    this.room.onchange = () => this.reset();
    this.toggle.onclick = () => this.choose(this.node.hidden);
    this.node.querySelector(".close").onclick = () => this.choose(false);
  }

  get isOpenDrawer() {
    return !this.node.hidden && !this.room.matches;
  }

  /** Closes a drawer, and gives a column the state that the user last chose. */
  reset() {
    this.node.classList.toggle("drawer", !this.room.matches);
    this.show(this.room.matches && preference(this.node.id) !== "closed");
  }

  /** Opens or closes the panel for the user, and moves the focus into or out of a drawer. */
  choose(isOpen) {
    this.show(isOpen);
    if (this.room.matches) setPreference(this.node.id, isOpen ? "open" : "closed");
    else (isOpen ? this.node.querySelector(".close") : this.toggle).focus();
  }

  show(isOpen) {
    this.node.hidden = !isOpen;
    this.toggle.ariaExpanded = String(isOpen);
    const drawer = PANELS.find((panel) => panel.isOpenDrawer);
    byId("backdrop").hidden = !drawer;
    for (const part of document.querySelectorAll("main, .panel")) {
      part.inert = Boolean(drawer) && part !== drawer.node;
    }
  }
}

const PANELS = [new Panel("sidebar", "52rem"), new Panel("monitor", "74rem")];

/** Closes the drawer that is open. Returns whether there was one. */
export function closeDrawers() {
  const drawer = PANELS.find((panel) => panel.isOpenDrawer);
  drawer?.choose(false);
  return Boolean(drawer);
}

PANELS.forEach((panel) => panel.reset());
byId("backdrop").onclick = closeDrawers;
